//! Readiness.

bitflags::bitflags! {
    /// The bits that `poll` and `epoll` have in common.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Events: u32 {
        /// `POLLIN`.
        const IN = 0x1;
        /// `POLLPRI`.
        const PRI = 0x2;
        /// `POLLOUT`.
        const OUT = 0x4;
        /// `POLLERR`.
        const ERR = 0x8;
        /// `POLLHUP`.
        const HUP = 0x10;
        /// `POLLNVAL`.
        const NVAL = 0x20;
        /// `POLLRDNORM`.
        const RDNORM = 0x40;
        /// `POLLRDBAND`.
        const RDBAND = 0x80;
        /// `POLLWRNORM`.
        const WRNORM = 0x100;
        /// `POLLWRBAND`.
        const WRBAND = 0x200;
        /// `POLLRDHUP`.
        const RDHUP = 0x2000;
    }
}

impl Events {
    /// There is something to read.
    pub const READABLE: Self = Self::IN.union(Self::RDNORM);
    /// There is room to write.
    pub const WRITABLE: Self = Self::OUT.union(Self::WRNORM);
    /// What is reported whether it was asked for or not.
    pub const ALWAYS: Self = Self::ERR.union(Self::HUP);
}
