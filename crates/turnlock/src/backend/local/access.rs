//! Who may use the directory: its owner alone, or a group.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::Path;
use std::{io, ptr};

use rustix::fs::{Gid, Mode, Stat, fchmod, fchown};
use rustix::process::geteuid;

use crate::backend::Fault;

#[derive(Clone, Copy, Debug)]
pub(super) enum Access {
    Private,
    Group(u32),
}

impl Access {
    /// Reads the URL option `group`: a name or a number.
    pub(super) fn group(group: &str) -> Result<Self, Fault> {
        // To `chown`, the greatest number means "no change".
        let gid = group.parse().ok().filter(|&gid| gid != u32::MAX).or_else(|| look_up(group));
        gid.map(Self::Group).ok_or_else(|| {
            Fault::Invalid(format!("there is no group {group:?}; give a name or a number that `id` shows"))
        })
    }

    /// Gives what we have just created its group and its mode, whatever the umask took from `owners`.
    pub(super) fn grant(self, created: impl AsFd, owners: Mode) -> io::Result<()> {
        let mode = match self {
            Self::Private => owners,
            Self::Group(gid) => {
                fchown(&created, None, Some(Gid::from_raw(gid)))?;
                owners | Mode::from_raw_mode(owners.as_raw_mode() >> 3)
            }
        };
        Ok(fchmod(created, mode)?)
    }

    /// Refuses a directory in which strangers could forge or remove entries.
    pub(super) fn check(self, path: &Path, stat: &Stat) -> Result<(), Fault> {
        let mode = Mode::from_raw_mode(stat.st_mode);
        let flaw = match self {
            _ if mode.contains(Mode::WOTH) => {
                "anybody may write to it; use a directory inside it, or run `chmod o-w` on it".into()
            }
            Self::Private if mode.contains(Mode::WGRP) => format!(
                "its group may write to it; add ?group={} to the URL to share it, or run `chmod g-w` on it",
                stat.st_gid
            ),
            Self::Private if stat.st_uid != geteuid().as_raw() => format!(
                "it belongs to user {}; use a directory of your own, or share one with ?group=NAME",
                stat.st_uid
            ),
            Self::Group(gid) if stat.st_gid != gid || !mode.contains(Mode::RWXG) => format!(
                "it is not shared with group {gid}; use a new directory, or run `chgrp -R {gid}` and \
                 `chmod -R g+rwX` on it"
            ),
            Self::Private | Self::Group(_) => return Ok(()),
        };
        Err(Fault::Refused(format!("will not keep locks in {path:?}: {flaw}")))
    }
}

fn look_up(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    let mut group = MaybeUninit::uninit();
    // Room for the names of all its members.
    let mut text = vec![0; 1 << 22];
    let mut found = ptr::null_mut();
    // SAFETY: every pointer is valid for the call, which leaves `found` null or pointing at `group`.
    unsafe {
        libc::getgrnam_r(name.as_ptr(), group.as_mut_ptr(), text.as_mut_ptr(), text.len(), &raw mut found);
        found.as_ref().map(|group| group.gr_gid)
    }
}
