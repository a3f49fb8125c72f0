//! Programs that only compute.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{check, rate};

/// Rounds a second, of a thousand steps of a random number generator each.
pub fn rounds(time: Duration, threads: u16, batch: bool) -> Result<f64> {
    if batch {
        // SAFETY: the pointer is to a live value of the type that the call expects.
        check(unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &libc::sched_param { sched_priority: 0 }) })?;
    }
    let start = Instant::now();
    let work = || {
        let (mut generator, mut rounds) = (fastrand::Rng::with_seed(1), 0.0);
        while start.elapsed() < time {
            for _ in 0..10_000 {
                black_box(generator.u64(..));
            }
            rounds += 10.0;
        }
        rounds
    };
    let total: f64 = thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("arithmetic cannot panic")).sum()
    });
    Ok(total / start.elapsed().as_secs_f64())
}

/// Bytes copied a second, between two buffers that are larger than a last-level cache.
pub fn bandwidth(time: Duration) -> Result<f64> {
    const PIECE_BYTES: usize = 1 << 20;
    let (from, mut to) = (vec![1u8; 256 * PIECE_BYTES], vec![2u8; 256 * PIECE_BYTES]);
    let mut start = 0;
    let pieces = rate(time, 1, || {
        black_box(&mut to[start..][..PIECE_BYTES]).copy_from_slice(&from[start..][..PIECE_BYTES]);
        start = (start + PIECE_BYTES) % from.len();
        Ok(())
    })?;
    Ok(pieces * PIECE_BYTES as f64)
}

/// The percentage of `time` for which this thread ran, and how far that was from `percent` over 10 ms: at worst, and
/// at the 95th percentile of all such spans.
///
/// The thread reads the clock without pause, so a gap between two readings is time that it did not get.
pub fn share(time: Duration, percent: f64) -> [f64; 3] {
    const SLOT: Duration = Duration::from_micros(100);
    const WINDOW_SLOTS: usize = 100;
    const GAP: Duration = Duration::from_micros(3);
    let mut slots = vec![Duration::from_nanos(1); time.div_duration_f64(SLOT) as usize];
    let (start, mut last) = (Instant::now(), Duration::ZERO);
    while let Some(slot) = slots.get_mut(last.div_duration_f64(SLOT) as usize) {
        let now = start.elapsed();
        if now - last < GAP {
            *slot += now - last;
        }
        last = now;
    }
    let busy = |slots: &[Duration]| 100.0 * slots.iter().sum::<Duration>().div_duration_f64(SLOT) / slots.len() as f64;
    let mut errors: Vec<_> = slots.windows(WINDOW_SLOTS).map(|window| (busy(window) - percent).abs()).collect();
    errors.sort_by(f64::total_cmp);
    [busy(&slots), errors[errors.len() - 1], errors[errors.len() * 95 / 100]]
}
