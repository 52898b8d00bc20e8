//! A command on a pseudo-terminal, and a person typing at it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use testbed::{PATIENCE, Process};

pub(crate) struct Terminal {
    pub(crate) process: Process,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    /// How many bytes of the screen `expect` has passed.
    seen: usize,
}

impl Terminal {
    /// Starts a command from a `Sandbox`, with a new terminal as its three streams and controlling terminal.
    pub(crate) fn start(command: &mut Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, Winsize { ws_row: 50, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let stream = || ioctl_tiocgptpeer(&master, flags).unwrap();
        command.stdin(stream()).stdout(stream()).stderr(stream()).env("TERM", "xterm");
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
        let process = Process::spawn_as_is(command);

        let keyboard = File::from(master);
        let screen = Arc::new(Mutex::new(Vec::new()));
        let (mut output, shown) = (keyboard.try_clone().unwrap(), Arc::clone(&screen));
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { process, keyboard, screen, seen: 0 }
    }

    /// Types `keys`: `\n` is Enter, `\x03` Ctrl-C and `\x1a` Ctrl-Z.
    pub(crate) fn send(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text` to appear after what was last expected. Typed keys appear too.
    #[track_caller]
    pub(crate) fn expect(&mut self, text: &str) {
        let start = Instant::now();
        loop {
            let screen = self.screen.lock().unwrap().clone();
            if let Some(at) = screen[self.seen..].windows(text.len()).position(|part| part == text.as_bytes())
            {
                self.seen += at + text.len();
                return;
            }
            assert!(start.elapsed() < PATIENCE, "no {text:?} on this screen:\n{}", self.screen());
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Everything shown so far, escapes included.
    pub(crate) fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned()
    }
}
