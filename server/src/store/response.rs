//! What is kept of a response.

use halfbyte_core::chat::{Message, ToolCall};

use crate::image_source::ImageSource;

/// A response holds only its own turn, so a chain of them takes memory by its length.
pub struct StoredResponse {
    /// The id of the response that it went on from.
    pub previous: Option<String>,
    pub input: Vec<Item>,
    pub output: Vec<Item>,
    /// The response as its client got it, without log-probabilities.
    pub json: String,
}

/// An item of input or output, as part of a turn.
#[derive(Clone)]
pub struct Item {
    pub message: Message,
    /// One for each image that the message marks.
    pub images: Vec<ImageSource>,
}

impl StoredResponse {
    pub fn items(&self) -> impl DoubleEndedIterator<Item = &Item> {
        self.input.iter().chain(&self.output)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.json.capacity() + self.items().map(Item::bytes).sum::<usize>()
    }
}

impl Item {
    pub fn bytes(&self) -> usize {
        let Message { role, content, reasoning, tool_calls, tool_call_id, .. } = &self.message;
        let calls = tool_calls.iter().flat_map(|call| [&call.id, &call.name, &call.arguments]);
        let images = self.images.iter().flat_map(|image| [&image.field, &image.url]);
        let texts = [role, content].into_iter().chain(reasoning).chain(tool_call_id).chain(calls).chain(images);
        let lists = tool_calls.capacity() * size_of::<ToolCall>() + self.images.capacity() * size_of::<ImageSource>();
        size_of::<Self>() + lists + texts.map(String::capacity).sum::<usize>()
    }
}

impl From<Message> for Item {
    fn from(message: Message) -> Self {
        Self { message, images: Vec::new() }
    }
}
