//! How one monitor tells another which of their channels have changed.
//!
//! Each side has a mailbox in a shared page: four bits for each channel, and a word that asks for the doorbell.
//!
//! **A sender sets its bit and then reads that word. A receiver sets the word and then reads the bits.** So at least one
//! sees what the other did, and no wake-up is lost. The sender that finds a request clears it, so a batch rings once.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Page, Side};

/// How many channels a mailbox tells apart. More share their numbers, and wake each other for nothing.
pub const NUMBERS: usize = WORDS * NUMBERS_IN_A_WORD;
const NUMBERS_IN_A_WORD: usize = 16;
const WORDS: usize = 64;

/// A bit for each of the words that follow it.
const SUMMARY: usize = 0;
const FIRST_WORD: usize = 1;
const WANTS_DOORBELL: usize = 96;
/// One more than the only CPU on which the owner runs, or 0.
const CPU: usize = 97;

/// The requests for the doorbell.
const NEXT_POST: u64 = 1;
const EVERY_POST: u64 = 2;

/// What has changed for the receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Change {
    /// It may have something to read.
    pub is_readable: bool,
    /// It may have room to write.
    pub is_writable: bool,
    /// Its monitor has something to do, even if no guest looks at the socket.
    pub needs_monitor: bool,
}

/// When a sender has to ring the doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    /// The receiver is awake, or has been rung for already.
    Never,
    /// The receiver sleeps, and looks at its mailbox whatever wakes it. So the sender may finish its batch first.
    Soon,
    /// The receiver learns of a post only by the doorbell.
    Now,
}

/// The mailbox of one side.
#[derive(Clone, Copy)]
pub struct Mailbox(pub Side);

impl Mailbox {
    #[inline]
    fn word(self, page: &Page, index: usize) -> &AtomicU64 {
        &page[self.0 as usize * 128 + index]
    }

    /// Tells its owner of a change that has been made.
    #[inline]
    pub fn post(self, page: &Page, number: usize, change: Change) -> Ring {
        let (index, place) = (number % NUMBERS / NUMBERS_IN_A_WORD, number % NUMBERS_IN_A_WORD);
        let Change { is_readable, is_writable, needs_monitor } = change;
        let bits = u64::from(is_readable) | u64::from(is_writable) << 1 | u64::from(needs_monitor) << 2;
        self.word(page, FIRST_WORD + index).fetch_or(bits << (4 * place), SeqCst);
        self.word(page, SUMMARY).fetch_or(1 << index, SeqCst);
        let request = self.word(page, WANTS_DOORBELL);
        match request.load(SeqCst) {
            0 => Ring::Never,
            NEXT_POST if request.fetch_and(!NEXT_POST, SeqCst) & NEXT_POST == 0 => Ring::Never,
            NEXT_POST => Ring::Soon,
            _ => Ring::Now,
        }
    }

    /// Takes what has been posted, and gives it to `deliver` with each channel's number. False if there is nothing.
    #[inline]
    pub fn collect(self, page: &Page, mut deliver: impl FnMut(usize, Change)) -> bool {
        let summary = self.word(page, SUMMARY);
        if summary.load(SeqCst) == 0 {
            return false;
        }
        let mut posted = summary.swap(0, SeqCst);
        while posted != 0 {
            let index = posted.trailing_zeros() as usize;
            let mut bits = self.word(page, FIRST_WORD + index).swap(0, SeqCst);
            while bits != 0 {
                let place = bits.trailing_zeros() as usize / 4;
                let [is_readable, is_writable, needs_monitor] = [1, 2, 4].map(|bit| bits >> (4 * place) & bit != 0);
                deliver(index * NUMBERS_IN_A_WORD + place, Change { is_readable, is_writable, needs_monitor });
                bits &= !(15 << (4 * place));
            }
            posted &= posted - 1;
        }
        true
    }

    /// Asks for the doorbell at the next post. False if there is something to collect already.
    #[inline]
    pub fn prepare_sleep(self, page: &Page) -> bool {
        self.request(page, NEXT_POST)
    }

    /// Asks for the doorbell at every post, until the owner [resumes](Mailbox::resume_polling). False as above.
    pub fn stop_polling(self, page: &Page) -> bool {
        self.request(page, EVERY_POST)
    }

    /// Says that the owner polls again.
    pub fn resume_polling(self, page: &Page) {
        self.word(page, WANTS_DOORBELL).fetch_and(!EVERY_POST, SeqCst);
    }

    #[inline]
    fn request(self, page: &Page, request: u64) -> bool {
        self.word(page, WANTS_DOORBELL).fetch_or(request, SeqCst);
        self.word(page, SUMMARY).load(SeqCst) == 0
    }

    /// Says that its owner runs on this CPU alone.
    pub fn set_only_cpu(self, page: &Page, cpu: u32) {
        self.word(page, CPU).store(u64::from(cpu) + 1, Relaxed);
    }

    /// Whether its owner has said so.
    #[inline]
    pub fn has_only_cpu(self, page: &Page, cpu: u32) -> bool {
        self.word(page, CPU).load(Relaxed) == u64::from(cpu) + 1
    }
}
