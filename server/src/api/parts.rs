//! The texts and images of one message.

use halfbyte_core::chat::Content;

use crate::image_source::ImageSource;
use crate::state::AppState;

pub enum Part {
    Text(String),
    Image(ImageSource),
}

/// The message's content, in which each image has a mark. Those images are added to `images`.
pub fn join(state: &AppState, parts: Vec<Part>, images: &mut Vec<ImageSource>) -> String {
    let marked = parts.iter().map(|part| match part {
        Part::Text(text) => Content::Text(text),
        Part::Image(_) => Content::Image,
    });
    let content = state.model.prompter().content(&Vec::from_iter(marked));
    images.extend(parts.into_iter().filter_map(|part| if let Part::Image(image) = part { Some(image) } else { None }));
    content
}
