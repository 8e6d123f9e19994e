//! Every documented item of the crate, with its exact signature and the traits that it implements.

use std::fmt::Debug;
use std::num::NonZeroUsize;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;

use halfbyte::{
    Backend, Canceller, Error, FinishReason, GenerateOptions, Generation, Image, LoadOptions, Message, Model, Prompt,
    Quantize, Report,
};
use serde::Serialize;

macro_rules! implements {
    ($subject:ty: $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        check::<$subject>();
    }};
}

/// A raw pointer to the field is never coerced by `Deref`, so the type must be the very one.
macro_rules! has_fields {
    ($subject:ty { $($field:ident: $kind:ty),+ $(,)? }) => {
        let _ = |value: &mut $subject| {
            $(let _: *mut $kind = &raw mut value.$field;)+
        };
    };
}

trait Plain: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Plain for T {}

#[test]
fn traits() {
    implements!(Model: Send + Sync + Unpin + 'static);
    implements!(Generation: Iterator<Item = Result<String, Error>> + Send + Unpin + 'static);
    implements!(Prompt: Plain + 'static);
    implements!(Canceller: Plain + 'static);
    implements!(LoadOptions: Plain + Default + 'static);
    implements!(GenerateOptions: Plain + Default + 'static);
    implements!(Message: Plain + Eq + Serialize + 'static);
    implements!(Image: Plain + Eq + 'static);
    implements!(Error: Plain + std::error::Error + 'static);
    implements!(Backend: Plain + Copy + Eq + Default + 'static);
    implements!(Quantize: Plain + Copy + Eq + 'static);
    implements!(FinishReason: Plain + Copy + Eq + Serialize + 'static);
    implements!(Report<'_>: Plain + Copy + Eq);
}

#[test]
fn functions() {
    let _: fn(&Model) -> &str = Model::backend;
    let _: fn(&Model) -> &[String] = Model::kernels;
    let _: fn(&Model) -> usize = Model::session_len;
    let _: fn(&Model) -> bool = Model::can_chat;
    let _: fn(&Model) -> bool = Model::can_see;
    let _: fn(&Model, &[Message]) -> Result<Prompt, Error> = Model::chat_prompt;
    let _: fn(&Model, &str) -> Result<Prompt, Error> = Model::raw_prompt;
    let _: fn(&Model, &Prompt, &GenerateOptions) -> Result<Generation, Error> = Model::generate;
    let _: fn(&Prompt) -> &[u32] = Prompt::token_ids;
    let _: fn(&Generation) -> &[u32] = Generation::token_ids;
    let _: fn(&Generation) -> Option<FinishReason> = Generation::finish_reason;
    let _: fn(&Generation) -> Canceller = Generation::canceller;
    let _: fn(&Canceller) = Canceller::cancel;
    let _: fn(&[u8]) -> Result<Image, Error> = Image::decode;
    let _: fn(Message, Image) -> Message = Message::with_image;
    let _: fn(Result<u8, Error>) -> halfbyte::Result<u8> = |result| result;
    let _: fn(Result<u8, String>) -> halfbyte::Result<u8, String> = |result| result;
}

/// The arguments have only the release's bounds, so a new bound such as `Send` fails here.
#[test]
fn generic_functions() {
    fn load<P: AsRef<Path>, F: FnMut(Report<'_>)>() {
        let _: fn(P, &LoadOptions) -> Result<Model, Error> = Model::load;
        let _: fn(P, &LoadOptions, F) -> Result<Model, Error> = Model::load_reporting;
    }
    fn say<T: Into<String>>() {
        let _: [fn(T) -> Message; 3] = [Message::system, Message::user, Message::assistant];
    }
    load::<&str, fn(Report<'_>)>();
    say::<&str>();
}

#[test]
fn fields() {
    has_fields!(LoadOptions {
        backend: Backend,
        device: Option<String>,
        threads: Option<NonZeroUsize>,
        tensor_parallel: Option<NonZeroUsize>,
        session_len: Option<NonZeroUsize>,
        quantize: Option<Quantize>,
        no_speculation: bool,
    });
    has_fields!(GenerateOptions {
        max_tokens: Option<usize>,
        temperature: Option<f32>,
        top_k: Option<usize>,
        top_p: Option<f32>,
        min_p: Option<f32>,
        repetition_penalty: Option<f32>,
        presence_penalty: Option<f32>,
        frequency_penalty: Option<f32>,
        seed: Option<u64>,
        stop: Vec<String>,
        ignore_eos: bool,
    });
    has_fields!(Message { role: String, content: String, images: Vec<Image> });
}

#[test]
fn variants() {
    let _ = [Backend::Auto, Backend::Cuda, Backend::Wgpu, Backend::Cpu, Backend::Reference];
    let _ = [Quantize::Int4, Quantize::Int8];
    let _: [fn(String) -> Error; 4] = [Error::Download, Error::Request, Error::Memory, Error::Backend];
    let _: fn(Error) -> Option<[String; 2]> = |error| match error {
        Error::File { path, problem, .. } => Some([path, problem]),
        _ => None,
    };
    let _: fn(&str, u64, u64) -> [Report<'_>; 2] =
        |file, done, total| [Report::Progress { file, done, total }, Report::Notice(file)];
    assert_eq!(Backend::default(), Backend::Auto);
}

#[test]
fn serialized_forms() {
    let turns = [Message::system("a"), Message::user("b"), Message::assistant("c")];
    let expected = serde_json::json!([
        [
            { "role": "system", "content": "a" },
            { "role": "user", "content": "b" },
            { "role": "assistant", "content": "c" },
        ],
        ["stop", "length"],
    ]);
    assert_eq!(serde_json::json!([turns, [FinishReason::Stop, FinishReason::Length]]), expected);
}
