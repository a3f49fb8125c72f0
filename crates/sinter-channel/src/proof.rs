//! How a monitor shows that it holds a socket, without giving the socket away.
//!
//! The proof is the `fdinfo` of an epoll instance that watches the socket. Only a holder can add such an entry or choose
//! its data. The data says what the holder vouches for, so a proof is of no use to a third process that passes it on as
//! its own. The instance also watches a socket that its monitor gives to nobody, whose inode number is that monitor's name.

/// The data of the entry that names the monitor. No claim has it.
pub const NAME: u64 = 0;

/// What a holder vouches for, by its inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// What is sent into this socket reaches the holder alone.
    ReplySocket(u64),
    /// The holder has made this file for the channel.
    File(u64),
}

impl Claim {
    /// The entry's data.
    pub fn data(self) -> u64 {
        match self {
            Self::ReplySocket(inode) => inode << 2 | 1,
            Self::File(inode) => inode << 2 | 2,
        }
    }

    /// The name of the monitor that holds a socket, if `info` has this claim of that holder's. `device` is in the kernel's
    /// own encoding.
    pub fn maker(self, info: &[u8], device: u64, inode: u64) -> Option<u64> {
        let mut lines = str::from_utf8(info).ok()?.lines();
        // Other kinds of file can have text of their owner's choice here, but only after a line of their own.
        for start in ["pos:", "flags:", "mnt_id:"] {
            lines.next()?.strip_prefix(start)?;
        }
        let (mut name, mut is_claimed) = (None, false);
        for line in lines.skip_while(|line| line.starts_with("ino:")) {
            let line = line.strip_prefix("tfd:")?;
            let field = |name| u64::from_str_radix(line.split_once(name)?.1.split_whitespace().next()?, 16).ok();
            if field(" sdev:")? == device {
                let entry = (field(" data:")?, field(" ino:")?);
                is_claimed |= entry == (self.data(), inode);
                name = name.or((entry.0 == NAME).then_some(entry.1));
            }
        }
        name.filter(|_| is_claimed)
    }
}
