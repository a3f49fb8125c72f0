//! The registers that a syscall leaves in the CPU and a task switch must save: x87, MXCSR, the upper parts of the
//! vector registers, zmm16-31 and the masks.
//!
//! Compiled code clears the upper parts before it calls a function, so at most switches only MXCSR and what AVX-512
//! adds are in use. Plain moves save those in a third of XSAVE's time. Anything else takes XSAVE, after which the CPU is
//! put back in its initial state. So the CPU never holds a guest's value that the next restore does not overwrite.
//!
//! Skylake and Cascade Lake Xeons lower their clock by up to a quarter for a millisecond after any 512-bit move. There
//! XSAVE stores zmm16-31, and 256-bit moves load them if their upper halves are zero, as glibc leaves them.

use core::arch::asm;
use core::arch::x86_64::__cpuid_count;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use crate::errno::{EINVAL, Result};
use crate::strict::monitor_only;
use crate::worker::Worker;

const X87: u32 = 1;
const SSE: u32 = 1 << 1;
const HIGH_VECTORS: u32 = 1 << 7;
const AVX512_EXTRAS: u32 = 1 << 5 | HIGH_VECTORS;
/// x87, SSE, AVX, AVX-512 and APX. Protection-key rights are never the guest's to load.
const GUEST_FEATURES: u32 = 0x0008_00e7;

/// The size of an [`Image`], which holds all of `GUEST_FEATURES` on Intel's and AMD's CPUs.
pub const IMAGE_BYTES: usize = 2688;
/// The size of the part that FXSAVE defines.
pub const LEGACY_BYTES: usize = 512;
const MXCSR: usize = 24;
const XMM: usize = 160;
const HEADER: usize = 512;
/// Where Intel's XSAVE puts the masks, and zmm16-31.
const MASKS: usize = 1088;
const ZMM16: usize = 1664;
const INITIAL_MXCSR: u32 = 0x1f80;
const INITIAL_CONTROL_WORD: [u8; 2] = [0x7f, 0x03];

static FEATURES: AtomicU32 = AtomicU32::new(0);
static CAN_ASK_IN_USE: AtomicBool = AtomicBool::new(false);
static SHUNS_512_BITS: AtomicBool = AtomicBool::new(false);
static INITIAL: Image = Image::initial();

/// Registers in the standard format of XSAVE, as in a signal frame.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Image(pub [u8; IMAGE_BYTES]);

impl Image {
    /// Every register in its initial state.
    pub const fn initial() -> Self {
        let mut bytes = [0; IMAGE_BYTES];
        [bytes[0], bytes[1]] = INITIAL_CONTROL_WORD;
        [bytes[MXCSR], bytes[MXCSR + 1], _, _] = INITIAL_MXCSR.to_le_bytes();
        Self(bytes)
    }

    /// Marks the image as holding only the part that FXSAVE defines.
    pub fn keep_legacy_only(&mut self) {
        self.0[HEADER..].fill(0);
        self.0[HEADER] = (X87 | SSE) as u8;
    }

    fn word(&self, offset: usize) -> u32 {
        u32::from_le_bytes(core::array::from_fn(|index| self.0[offset + index]))
    }
}

/// The XSAVE features that guests have.
#[inline]
pub fn features() -> u32 {
    FEATURES.load(Relaxed)
}

/// How much of an [`Image`] those take on this CPU.
pub fn used_bytes() -> usize {
    let parts = (2..u32::BITS).filter(|part| features() >> part & 1 != 0).map(|part| __cpuid_count(0xd, part));
    parts.map(|part| (part.ebx + part.eax) as usize).fold(HEADER + 64, usize::max).min(IMAGE_BYTES)
}

#[inline]
fn control_register(index: u32) -> u32 {
    let value;
    // SAFETY: register 0 exists wherever XSAVE does, and register 1 is read only where `detect` found it.
    unsafe { asm!("xgetbv", in("ecx") index, out("eax") value, out("edx") _, options(nomem, nostack)) };
    value
}

pub(crate) fn detect() {
    let features = control_register(0) & GUEST_FEATURES;
    FEATURES.store(features, Relaxed);
    // CPUID leaves a virtual machine, which is slow, and every CPU with AVX-512 can say what is in use.
    CAN_ASK_IN_USE.store(features & AVX512_EXTRAS != 0 || __cpuid_count(0xd, 1).eax & 4 != 0, Relaxed);
    let is_family_6_model_85 = || __cpuid_count(1, 0).eax & 0x0fff_0ff0 == 0x0005_0650;
    SHUNS_512_BITS.store(features & AVX512_EXTRAS != 0 && is_family_6_model_85(), Relaxed);
}

/// # Safety
/// `image` must be aligned and hold a valid XSAVE image.
#[inline]
unsafe fn load_image(image: *const u8) {
    // SAFETY: the image is valid. The mask leaves out the key rights, and the monitor uses no register that changes
    // but xmm0-15, which are declared lost.
    unsafe {
        asm!(monitor_only!("xrstor64 [rdi]"), in_guest = const offset_of!(Worker, in_guest),
            in("rdi") image, in("eax") features(), in("edx") 0, clobber_abi("sysv64"));
    }
}

fn store_image(image: &mut Image) {
    image.0[HEADER..HEADER + 64].fill(0);
    // SAFETY: the image is aligned, and large enough for these features.
    unsafe { asm!("xsave64 [{}]", in(reg) image.0.as_mut_ptr(), in("eax") features(), in("edx") 0, options(nostack)) };
}

/// Puts the CPU's registers in their initial state.
pub(crate) fn clear() {
    // SAFETY: the initial image is valid.
    unsafe { load_image(INITIAL.0.as_ptr()) };
}

/// Linux marks x87 as in use in every signal frame. Unmarking an empty one keeps its thread on the fast way.
fn forget_empty_x87(image: &mut [u8; HEADER + 1]) {
    if image[..2] == INITIAL_CONTROL_WORD && image[2..5] == [0; 3] {
        image[HEADER] &= !(X87 as u8);
    }
}

/// Loads the CPU from a real signal frame, and returns the frame's xmm0-15.
///
/// # Safety
/// `frame` must be the XSAVE image of a signal frame that the kernel has just written.
#[inline]
pub(crate) unsafe fn load_frame(frame: *mut u8) -> [u128; 16] {
    // SAFETY: the kernel's image is aligned, valid and longer than its header, and stays valid without the x87 bit.
    unsafe {
        forget_empty_x87(&mut *frame.cast());
        load_image(frame);
        frame.add(XMM).cast::<[u128; 16]>().read()
    }
}

/// A thread's saved registers.
#[derive(Clone)]
#[repr(C)]
pub(crate) struct Wide {
    /// An XSAVE image, or only the masks and zmm16-31.
    image: Image,
    mxcsr: u32,
    is_xsave_image: bool,
}

impl Wide {
    pub(crate) fn initial() -> Self {
        Self { image: Image([0; IMAGE_BYTES]), mxcsr: INITIAL_MXCSR, is_xsave_image: false }
    }

    #[inline(always)]
    pub(crate) fn save(&mut self) {
        self.is_xsave_image =
            !CAN_ASK_IN_USE.load(Relaxed) || control_register(1) & features() & !(SSE | AVX512_EXTRAS) != 0;
        if self.is_xsave_image {
            return self.save_all();
        }
        // SAFETY: these only store registers, into fields that are aligned and large enough, and use AVX-512 only
        // where the kernel has enabled it.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) &raw mut self.mxcsr, options(nostack, preserves_flags));
            if features() & AVX512_EXTRAS != 0 {
                sinter_save_avx512(&raw mut self.image, SHUNS_512_BITS.load(Relaxed));
            }
        }
    }

    #[cold]
    fn save_all(&mut self) {
        store_image(&mut self.image);
        self.tidy();
        clear();
    }

    fn tidy(&mut self) {
        if let Some(head) = self.image.0.first_chunk_mut() {
            forget_empty_x87(head);
        }
    }

    #[inline(always)]
    pub(crate) fn restore(&self) {
        // SAFETY: the values came from the CPU or passed `import`'s checks, and the monitor uses none of these
        // registers. AVX-512 is used only where the kernel has enabled it.
        unsafe {
            if self.is_xsave_image {
                return load_image(self.image.0.as_ptr());
            }
            let mut present = 0u32;
            asm!("stmxcsr [{}]", in(reg) &raw mut present, options(nostack, preserves_flags));
            if present != self.mxcsr {
                asm!("ldmxcsr [{}]", in(reg) &raw const self.mxcsr, options(nostack, preserves_flags));
            }
            if features() & AVX512_EXTRAS != 0 {
                sinter_restore_avx512(&raw const self.image, SHUNS_512_BITS.load(Relaxed));
            }
        }
    }
}

core::arch::global_asm!(
    ".globl sinter_save_avx512, sinter_restore_avx512",
    "sinter_save_avx512:",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
    "kmovq [rdi + {masks} + 8 * \\n], k\\n",
    ".endr",
    "test sil, sil",
    "jz 2f",
    "mov eax, {high_vectors}",
    "xor edx, edx",
    "xsave64 [rdi]",
    "ret",
    "2:",
    ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
    "vmovdqa64 [rdi + {zmm16} + 64 * (\\n - 16)], zmm\\n",
    ".endr",
    "ret",
    "sinter_restore_avx512:",
    "test sil, sil",
    "jz 2f",
    "vpxorq xmm16, xmm16, xmm16",
    ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
    "vporq ymm16, ymm16, [rdi + {zmm16} + 64 * (\\n - 16) + 32]",
    ".endr",
    "vptestmq k0, ymm16, ymm16",
    "kortestw k0, k0",
    "jnz 2f",
    ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
    "vmovdqa64 ymm\\n, [rdi + {zmm16} + 64 * (\\n - 16)]",
    ".endr",
    "jmp 3f",
    "2:",
    ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
    "vmovdqa64 zmm\\n, [rdi + {zmm16} + 64 * (\\n - 16)]",
    ".endr",
    "3:",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
    "kmovq k\\n, [rdi + {masks} + 8 * \\n]",
    ".endr",
    "ret",
    masks = const MASKS,
    zmm16 = const ZMM16,
    high_vectors = const HIGH_VECTORS,
);

unsafe extern "sysv64" {
    fn sinter_save_avx512(to: *mut Image, shuns_512_bits: bool);
    fn sinter_restore_avx512(from: *const Image, shuns_512_bits: bool);
}

/// Makes an image of saved registers. No context may be loaded.
pub(crate) fn export(wide: &Wide, xmm: &[u128; 16]) -> Image {
    let mut image = Image([0; IMAGE_BYTES]);
    wide.restore();
    store_image(&mut image);
    clear();
    image.0[HEADER] |= (X87 | SSE) as u8;
    for (bytes, register) in image.0[XMM..].chunks_exact_mut(16).zip(xmm) {
        bytes.copy_from_slice(&register.to_le_bytes());
    }
    image
}

/// Takes registers from an image that a guest may have changed.
pub(crate) fn import(image: &Image, wide: &mut Wide, xmm: &mut [u128; 16]) -> Result<()> {
    if image.word(MXCSR) > 0xffff || image.0[HEADER + 8..HEADER + 64].iter().any(|&byte| byte != 0) {
        return Err(EINVAL);
    }
    let present = image.word(HEADER) & features();
    wide.image.clone_from(image);
    wide.image.0[HEADER..HEADER + 8].copy_from_slice(&u64::from(present).to_le_bytes());
    wide.is_xsave_image = true;
    wide.tidy();
    for (register, bytes) in xmm.iter_mut().zip(image.0[XMM..].as_chunks().0) {
        *register = if present & SSE == 0 { 0 } else { u128::from_le_bytes(*bytes) };
    }
    Ok(())
}
