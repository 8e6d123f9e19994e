//! An answer as a list of blocks, each of one kind: Anthropic's content blocks, and the output items of a response.

use halfbyte_core::chat::{Delta, Finish};

#[derive(PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
    /// False while it is open, and for good if it was cut short or is a malformed call.
    pub is_whole: bool,
}

/// What happened to the block at an index. One block closes before the next opens.
pub enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    /// `None` until the answer is over.
    pub finish: Option<Finish>,
    is_last_open: bool,
}

impl Blocks {
    /// A whole answer, which need not show a call before it is known to be sound.
    pub fn whole(deltas: Vec<Delta>) -> Self {
        let mut blocks = Self::default();
        for delta in deltas {
            match delta {
                Delta::CallStart { .. } | Delta::CallArguments(_) | Delta::CallBroken => {}
                Delta::Call(call) => {
                    blocks.close(true);
                    let kind = Kind::Call { id: call.id, name: call.name };
                    blocks.all.push(Block { kind, text: call.arguments, is_whole: true });
                }
                delta => _ = blocks.push(delta),
            }
        }
        blocks
    }

    pub fn push(&mut self, delta: Delta) -> Vec<Change> {
        match delta {
            Delta::Reasoning(more) => self.write(Kind::Reasoning, more),
            Delta::Text(more) => self.write(Kind::Text, more),
            Delta::CallStart { id, name } => self.open(Kind::Call { id, name }),
            Delta::CallArguments(more) => Vec::from_iter(self.grow(more)),
            Delta::Call(_) => Vec::from_iter(self.close(true)),
            Delta::CallBroken => Vec::from_iter(self.close(false)),
            Delta::Done(finish) => {
                let is_whole = finish != Finish::Length;
                self.finish = Some(finish);
                Vec::from_iter(self.close(is_whole))
            }
            _ => Vec::new(),
        }
    }

    fn write(&mut self, kind: Kind, more: String) -> Vec<Change> {
        let goes_on = self.current().is_some_and(|(_, block)| block.kind == kind);
        let mut changes = if goes_on { Vec::new() } else { self.open(kind) };
        changes.extend(self.grow(more));
        changes
    }

    fn open(&mut self, kind: Kind) -> Vec<Change> {
        let changes = self.close(true).into_iter().chain([Change::Opened(self.all.len())]).collect();
        self.all.push(Block { kind, text: String::new(), is_whole: false });
        self.is_last_open = true;
        changes
    }

    fn grow(&mut self, more: String) -> Option<Change> {
        let (index, block) = self.current()?;
        block.text.push_str(&more);
        Some(Change::Grew(index, more))
    }

    fn close(&mut self, is_whole: bool) -> Option<Change> {
        let (index, block) = self.current()?;
        block.is_whole = is_whole;
        self.is_last_open = false;
        Some(Change::Closed(index))
    }

    fn current(&mut self) -> Option<(usize, &mut Block)> {
        self.all.iter_mut().enumerate().next_back().filter(|_| self.is_last_open)
    }
}
