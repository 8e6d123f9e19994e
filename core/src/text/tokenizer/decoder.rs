//! Turns vocabulary pieces into text, one at a time.
//!
//! The crate's decoders take a whole sequence, and a late token can change their earlier output. This one only appends
//! and remembers at most three bytes, so streamed and unstreamed text are the same by construction.

use serde_json::Value;

/// A `decoder` of `tokenizer.json`: edits to each piece, then pieces to bytes, then a trim of the text's start.
#[derive(Default)]
pub(super) struct Decoder {
    edits: Vec<Edit>,
    spelling: Spelling,
    /// Up to this many of this character are dropped from the start of the text.
    strip: Option<(char, u64)>,
}

enum Edit {
    Replace {
        from: String,
        to: String,
    },
    /// `mark` stands for a space, except in the first piece if encoding put it there.
    Metaspace {
        mark: char,
        prepended: bool,
    },
}

/// How a piece spells bytes.
#[derive(Clone, Copy, Default, PartialEq)]
enum Spelling {
    #[default]
    Plain,
    /// Each character stands for one byte.
    ByteLevel,
    /// A piece such as `<0x0A>` stands for one byte.
    ByteFallback,
}

/// The progress of decoding one sequence.
#[derive(Clone, Default)]
pub(in crate::text) struct DecodeState {
    /// The first bytes of an unfinished character.
    pending: Vec<u8>,
    seen_piece: bool,
    seen_text: bool,
    stripped: u64,
}

impl DecodeState {
    /// Whether the text has begun. From then on, only the last three bytes bear on what follows.
    pub fn is_past_start(&self) -> bool {
        self.seen_text
    }

    pub fn is_inside_character(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Passes over a part of the text.
    pub fn skip(&mut self) {
        self.pending.clear();
    }
}

impl Decoder {
    pub fn byte_level() -> Self {
        Self { spelling: Spelling::ByteLevel, ..Self::default() }
    }

    /// Reads the steps of a `decoder`, or describes the one that cannot be used.
    pub fn new(steps: &[&Value]) -> Result<Self, String> {
        if steps.is_empty() {
            return Err("no decoder".into());
        }
        let mut decoder = Self::default();
        let mut fused = false;
        for step in steps {
            decoder.add(step, &mut fused).ok_or_else(|| format!("the decoder step {step}"))?;
        }
        Ok(decoder)
    }

    /// `fused` says whether the steps so far have joined the pieces into one text.
    fn add(&mut self, step: &Value, fused: &mut bool) -> Option<()> {
        let on_pieces = !*fused && self.spelling == Spelling::Plain;
        match step["type"].as_str()? {
            "Replace" if on_pieces => self.edits.push(Edit::Replace {
                from: step["pattern"]["String"].as_str()?.to_owned(),
                to: step["content"].as_str()?.to_owned(),
            }),
            "Metaspace" if on_pieces => self.edits.push(Edit::Metaspace {
                mark: step["replacement"].as_str()?.parse().ok()?,
                prepended: step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
            }),
            "ByteFallback" if on_pieces => self.spelling = Spelling::ByteFallback,
            "ByteLevel" if on_pieces => {
                self.spelling = Spelling::ByteLevel;
                *fused = true;
            }
            "Fuse" => *fused = true,
            "Strip" if *fused && self.strip.is_none() && step["stop"] == 0 => {
                self.strip = Some((step["content"].as_str()?.parse().ok()?, step["start"].as_u64()?));
            }
            _ => return None,
        }
        Some(())
    }

    /// The bytes that `piece` stands for. The first piece of a text may lose a space.
    pub fn bytes(&self, mut piece: String, first: bool) -> Vec<u8> {
        for edit in &self.edits {
            piece = match edit {
                Edit::Replace { from, to } => piece.replace(from, to),
                Edit::Metaspace { mark, prepended: true } if first => piece.replace(*mark, ""),
                Edit::Metaspace { mark, .. } => piece.replace(*mark, " "),
            };
        }
        let spelled = match self.spelling {
            Spelling::Plain => None,
            Spelling::ByteLevel => piece.chars().map(byte_of_character).collect(),
            Spelling::ByteFallback => byte_of_piece(&piece).map(|byte| vec![byte]),
        };
        spelled.unwrap_or_else(|| piece.into_bytes())
    }

    /// Appends to `text` the characters that `piece` completes.
    pub fn push(&self, state: &mut DecodeState, piece: String, text: &mut String) {
        let mut bytes = std::mem::take(&mut state.pending);
        bytes.extend(self.bytes(piece, !state.seen_piece));
        state.seen_piece = true;

        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.write(state, chunk.valid(), text);
            state.pending = chunk.invalid().to_vec();
            let unfinished = str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none());
            if !unfinished || chunks.peek().is_some() {
                self.flush(state, text);
            }
        }
    }

    /// Gives up on the pending bytes. Upstream writes one U+FFFD for them all, or with byte fallback one for each.
    pub fn flush(&self, state: &mut DecodeState, text: &mut String) {
        let bytes = std::mem::take(&mut state.pending).len();
        let replacements = if self.spelling == Spelling::ByteFallback { bytes } else { bytes.min(1) };
        self.write(state, &"\u{FFFD}".repeat(replacements), text);
    }

    fn write(&self, state: &mut DecodeState, mut new: &str, text: &mut String) {
        while let Some((character, max_stripped)) = self.strip
            && !state.seen_text
            && state.stripped < max_stripped
            && let Some(rest) = new.strip_prefix(character)
        {
            new = rest;
            state.stripped += 1;
        }
        state.seen_text |= !new.is_empty();
        text.push_str(new);
    }
}

/// GPT-2's alphabet: visible Latin-1 bytes stand for themselves, and the other 68 are numbered in order from U+0100.
pub(super) fn byte_of_character(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}

/// The inverse of [`byte_of_character`].
pub(super) fn character_of_byte(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7F..=0xA0 => code - 0x7F + 0x121,
        0xAD => 0x143,
        code => code,
    };
    char::from_u32(code).expect("the alphabet ends far below the surrogates")
}

fn byte_of_piece(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
