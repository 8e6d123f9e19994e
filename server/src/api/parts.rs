//! The texts and images of one message.

use halfbyte_core::chat::Content;

use super::fields::Fields;
use crate::error::ApiError;
use crate::image_source::ImageSource;
use crate::state::AppState;

pub enum Part {
    Text(String),
    Image(ImageSource),
}

/// The error for a part of the type `kind`, which holds a video.
pub fn refuse_video(part: &Fields, kind: &str) -> ApiError {
    part.invalid("type", format_args!("is `{kind}`, but video is not supported; send some of its frames as images"))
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
