//! The terminal's second screen, for as long as a value lives.

use std::io::{self, Read, Write};

use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use tokio_util::sync::CancellationToken;

/// The second screen, with no cursor, and with long lines cut off and not wrapped.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[K";
const CLEAR_REST: &str = "\x1b[J";

/// Also Ctrl-C and Ctrl-D.
const QUIT: &[u8] = b"qQ\x03\x04";

pub struct Screen {
    /// How the keyboard was set, if there is one.
    keyboard: Option<Termios>,
}

impl Screen {
    /// Cancels `stop` when a key asks for that.
    pub fn enter(stop: CancellationToken) -> io::Result<Self> {
        let screen = Self { keyboard: termios::tcgetattr(io::stdin()).ok() };
        if let Some(mut keyboard) = screen.keyboard.clone() {
            // Without signals from the keyboard, Ctrl-Z cannot leave the shell with the terminal in this state.
            keyboard.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG);
            keyboard.special_codes[SpecialCodeIndex::VMIN] = 1;
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &keyboard)?;
            std::thread::spawn(move || {
                let _stop = stop.drop_guard();
                io::stdin().lock().bytes().map_while(Result::ok).find(|key| QUIT.contains(key))
            });
        }
        send(ENTER).map(|()| screen)
    }

    /// Shows as many of the lines as fit.
    pub fn draw(&mut self, picture: &str) -> io::Result<()> {
        let height = termios::tcgetwinsize(io::stdout()).ok().map(|size| size.ws_row).filter(|rows| *rows > 0);
        let lines = picture.lines().take(height.map_or(usize::MAX, usize::from));
        let lines: Vec<_> = lines.map(|line| format!("{CLEAR_LINE}{line}")).collect();
        send(&format!("{HOME}{}{CLEAR_REST}", lines.join("\n")))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        send(LEAVE).ok();
        if let Some(keyboard) = &self.keyboard {
            termios::tcsetattr(io::stdin(), OptionalActions::Now, keyboard).ok();
        }
    }
}

fn send(codes: &str) -> io::Result<()> {
    let mut terminal = io::stdout().lock();
    terminal.write_all(codes.as_bytes()).and_then(|()| terminal.flush())
}
