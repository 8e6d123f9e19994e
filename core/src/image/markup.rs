//! How an image is written in a prompt.

use super::tile::Tile;

/// How an image is written in a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Markup {
    /// The token before the image, the placeholder for each of its rows, and the token after.
    pub tokens: [&'static str; 3],
    /// Where it stands in a message.
    pub placement: Placement,
    /// Whether each tile says where it lies, as SmolVLM's do.
    pub tags_tiles: bool,
}

/// Where an image stands in a message.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// On a line of its own, as every text is. A word may introduce it, with its number in the message.
    OwnLine(Option<&'static str>),
    /// Where the chat template writes this mark for it. Line ends in the mark follow the image.
    AtMark(&'static str),
}

impl Markup {
    /// The text before the rows of tile number `index` of an image.
    pub fn before(&self, index: usize, tile: &Tile) -> String {
        let opening = self.tokens[0];
        match (self.tags_tiles, tile.place, index) {
            (false, _, 0) => opening.into(),
            (false, ..) => String::new(),
            (true, Some([column, row]), _) => {
                let line_end = if column == 0 && row > 0 { "\n" } else { "" };
                format!("{line_end}{opening}<row_{}_col_{}>", row + 1, column + 1)
            }
            (true, None, 0) => format!("{opening}<global-img>"),
            (true, None, _) => format!("\n\n{opening}<global-img>"),
        }
    }

    /// The text after an image's last rows.
    pub fn after(&self) -> String {
        let line_ends = match self.placement {
            Placement::OwnLine(_) => "",
            Placement::AtMark(mark) => &mark[mark.trim_end().len()..],
        };
        format!("{}{line_ends}", self.tokens[2])
    }
}
