//! The allow-list around a pod: its host processes can make only the calls that this crate has code for.

use alloc::vec::Vec;

use linux_raw_sys::prctl::PR_SET_NO_NEW_PRIVS;

use crate::errno::{E2BIG, EPERM, Result};
use crate::gate::label;
use crate::raw::{call, number};
use crate::strict;

const SET_MODE_FILTER: usize = 1;
/// Older kernels otherwise turn on a mitigation that slows every guest.
const FLAG_SPEC_ALLOW: usize = 4;
const ARCHITECTURE_X86_64: u32 = 0xc000_003e;

/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ADDRESS: u32 = 8;

/// An instruction of classic BPF. A jump skips `if_true` or `if_false` instructions.
#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    operand: u32,
}

const EQUAL: u16 = 0x15;
const AT_LEAST: u16 = 0x35;
const ALLOW: Instruction = jump(0x06, 0x7fff_0000, 0, 0);
const DENY: Instruction = jump(0x06, 0x0005_0000 | EPERM.0 as u32, 0, 0);

const fn jump(code: u16, operand: u32, if_true: u8, if_false: u8) -> Instruction {
    Instruction { code, if_true, if_false, operand }
}

const fn load(offset: u32) -> Instruction {
    jump(0x20, offset, 0, 0)
}

/// The numbers of the allowed calls, in order.
fn allowed(extra: &[u32]) -> Vec<u32> {
    // The kernel makes these on a thread's behalf: after a stop, in the vDSO, and for the vsyscall page.
    let _ = [number!(__NR_restart_syscall), number!(__NR_clock_gettime)];
    let _ = [number!(__NR_gettimeofday), number!(__NR_time), number!(__NR_getcpu)];
    let (start, end) = (label!(__start_sinter_host_calls), label!(__stop_sinter_host_calls));
    // SAFETY: the linker puts these symbols around a read-only section that holds only `u32`s.
    let recorded = unsafe { core::slice::from_raw_parts(start as *const u32, (end - start) / 4) };
    let mut is_allowed = alloc::vec![false; recorded.iter().chain(extra).max().map_or(0, |&last| last as usize + 1)];
    recorded.iter().chain(extra).for_each(|&number| is_allowed[number as usize] = true);
    (0..).zip(is_allowed).filter_map(|(number, is_allowed)| is_allowed.then_some(number)).collect()
}

/// A binary search for the call's number, with one instruction for each edge of a run of allowed numbers. Linux
/// compiles the filter whenever a pod starts, so its length counts.
fn search(allowed: &[u32]) -> Result<Vec<Instruction>> {
    let runs = allowed.chunk_by(|low, high| low + 1 == *high);
    let edges: Vec<u32> = runs.flat_map(|run| [run[0], run[run.len() - 1] + 1]).collect();
    let mut program = Vec::new();
    let mut pending = alloc::vec![(0, edges.len())];
    while let Some((start, end)) = pending.pop().filter(|(start, end)| start < end) {
        let middle = (start + end) / 2;
        // A number that has passed an odd count of edges is inside a run.
        let to_verdict = |passed: usize| edges.len() - program.len() - 1 + passed % 2;
        let below = if start == middle { to_verdict(start) } else { 0 };
        let above = if middle + 1 == end { to_verdict(end) } else { middle - start };
        let [above, below] = [above, below].map(|skipped| u8::try_from(skipped).map_err(|_| E2BIG));
        program.push(jump(AT_LEAST, edges[middle], above?, below?));
        pending.extend([(middle + 1, end), (start, middle)].into_iter().filter(|(start, end)| start < end));
    }
    program.extend([DENY, ALLOW]);
    Ok(program)
}

/// Limits the calling thread, and all that it starts, to this crate's calls and `extra`. Others fail with `EPERM`.
pub fn install(extra: &[u32]) -> Result<()> {
    let mut program = alloc::vec![load(ARCHITECTURE), jump(EQUAL, ARCHITECTURE_X86_64, 1, 0), DENY];
    if strict::is_enabled() {
        // A guest can jump to the one `syscall` that the dispatch lets through, so that one may only ask for the id.
        let address = label!(sinter_undispatched) as u64;
        program.extend([load(ADDRESS), jump(EQUAL, address as u32, 0, 5)]);
        program.extend([load(ADDRESS + 4), jump(EQUAL, (address >> 32) as u32, 0, 3)]);
        program.extend([load(NUMBER), jump(EQUAL, number!(__NR_gettid) as u32, 1, 0), DENY]);
    }
    program.push(load(NUMBER));
    program.extend(search(&allowed(extra))?);
    let description = [program.len(), program.as_ptr() as usize];
    // SAFETY: the kernel only reads the description, which has the layout of `sock_fprog`, and the program.
    unsafe {
        call!(__NR_prctl, PR_SET_NO_NEW_PRIVS, 1)?;
        call!(__NR_seccomp, SET_MODE_FILTER, FLAG_SPEC_ALLOW, description.as_ptr()).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(program: &[Instruction], number: u32) -> bool {
        let mut next = 0;
        while program[next].code == AT_LEAST {
            let Instruction { if_true, if_false, operand, .. } = program[next];
            next += 1 + usize::from(if number >= operand { if_true } else { if_false });
        }
        program[next].operand == ALLOW.operand
    }

    #[test]
    fn the_search_admits_exactly_its_numbers() {
        for modulus in 1..40 {
            let allowed: Vec<u32> = (0..250).filter(|number| number * number % modulus < modulus / 2).collect();
            let program = search(&allowed).unwrap();
            for number in (0..300).chain([1 << 30, u32::MAX]) {
                assert_eq!(is_allowed(&program, number), allowed.contains(&number), "{number} modulo {modulus}");
            }
        }
    }
}
