//! The images of a request: from data or an allowed host, decoded one at a time, and held within a limit.
//!
//! Each download and each decoding is a turn of its own, so requests alternate, and one whose client left takes no more.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use halfbyte::internal::fetch_media;
use halfbyte::{Image, ImageOptions};
use halfbyte_core::chat::Problem;
use halfbyte_core::image::{MAX_IMAGE_BYTES, MAX_SETTABLE_PIXELS, MAX_TILES, Tile, check_count};
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::image_source::ImageSource;
use crate::presence::Presence;
use crate::state::AppState;
use crate::threads;

/// A large tile takes a permit for every so many pixels.
const PERMIT_PIXELS: usize = 448 * 448;

impl ImageSource {
    /// The image at `url`, which the request has in `field`.
    pub fn new(state: &AppState, field: String, url: String, options: ImageOptions) -> ApiResult<Self> {
        state.model.prompter().pictures().map_err(|error| ApiError::from(error).about(&field))?;
        Ok(Self { field, url, options })
    }

    /// From a part of the type `image_url`.
    pub fn take(state: &AppState, part: &mut Fields) -> ApiResult<Self> {
        let field = part.path("image_url");
        state.model.prompter().pictures().map_err(|error| ApiError::from(error).about(&part.path("type")))?;
        // Qwen's own API has the options beside `image_url`, and lmdeploy's inside it.
        let beside = take_options(part)?;
        let mut image = match part.require("image_url")? {
            serde_json::Value::String(url) => return Ok(Self { field, url, options: beside }),
            object => Fields::at(&field, object)?,
        };
        Ok(Self { field, options: take_options(&mut image)?.or(beside), url: image.require("url")? })
    }
}

/// How finely an image is to be seen.
pub fn take_options(fields: &mut Fields) -> ApiResult<ImageOptions> {
    let mut options = ImageOptions::default();
    options.low_detail = fields.take::<String>("detail")?.as_deref() == Some("low");
    options.min_pixels = fields.within("min_pixels", 0..=MAX_SETTABLE_PIXELS)?;
    options.max_pixels = fields.within("max_pixels", 1..=MAX_SETTABLE_PIXELS)?;
    options.max_tiles = fields.within("max_dynamic_patch", 1..=MAX_TILES)?;
    Ok(options)
}

/// Gives `images` the options in vLLM's `mm_processor_kwargs`, where they have none of their own.
pub fn take_request_options(fields: &mut Fields, images: &mut [ImageSource]) -> ApiResult<()> {
    const NAME: &str = "mm_processor_kwargs";
    // Anything but an object is left to be refused with the unsupported fields, unless it is empty.
    if !fields.peek(NAME).is_some_and(serde_json::Value::is_object) {
        return Ok(());
    }
    let mut settings = fields.required_child(NAME)?;
    let options = take_options(&mut settings)?;
    settings.refuse_others("min_pixels, max_pixels, max_dynamic_patch and detail")?;
    images.iter_mut().for_each(|image| image.options = image.options.or(options));
    Ok(())
}

/// Each image's tiles, and the permits to hold them.
pub async fn load(
    state: &AppState,
    images: Vec<ImageSource>,
    names: FieldNames,
    presence: &Presence,
) -> ApiResult<(Vec<Vec<Tile>>, Vec<OwnedSemaphorePermit>)> {
    check_count(images.len()).map_err(|error| names.refuse(error.into()))?;
    let mut download_time = state.settings.client_timeout;
    let mut all = Vec::new();
    let mut permits = Vec::new();
    let mut tokens = 0;
    for ImageSource { field, url, options } in images {
        let file =
            fetch(state, url, &mut download_time, presence.clone()).await.map_err(|error| error.about(&field))?;
        let tiles = cut(state, file, options, presence.clone()).await.map_err(|error| error.about(&field))?;
        tokens += tiles.iter().map(|tile| tile.tokens).sum::<usize>();
        let context = state.model.session_len();
        if tokens > context {
            let tokens = format!("at least {tokens} tokens of images");
            return Err(names.refuse(Problem::ContextFull { tokens, context }));
        }
        let count: usize = tiles.iter().map(|tile| (tile.size[0] * tile.size[1] / PERMIT_PIXELS).max(1)).sum();
        permits.push(Arc::clone(&state.tiles).try_acquire_many_owned(count as u32).map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the server holds as many images as it can; try again shortly")
                .code("rate_limit_exceeded")
        })?);
        all.push(tiles);
    }
    Ok((all, permits))
}

enum ImageFile {
    DataUrl(String),
    /// It keeps the permit to download, which bounds how many files wait for the decoder.
    Fetched(Vec<u8>, OwnedSemaphorePermit),
}

/// A download takes its time out of `time_left`.
async fn fetch(state: &AppState, url: String, time_left: &mut Duration, presence: Presence) -> ApiResult<ImageFile> {
    let is_data = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    if is_data {
        return Ok(ImageFile::DataUrl(url));
    }
    let hosts = state.settings.media_hosts.clone();
    let permit = threads::turn(&state.downloads).await;
    let deadline = Instant::now() + *time_left;
    let is_wanted = move || presence.check().is_ok();
    let download = move || {
        fetch_media(&url, Some(&hosts), MAX_IMAGE_BYTES, deadline, is_wanted)
            .map(|bytes| ImageFile::Fetched(bytes, permit))
    };
    let file = threads::run(download).await??;
    *time_left = deadline.saturating_duration_since(Instant::now());
    Ok(file)
}

async fn cut(state: &AppState, file: ImageFile, mut options: ImageOptions, presence: Presence) -> ApiResult<Vec<Tile>> {
    let tiling = state.model.prompter().pictures()?.tiling;
    options.max_tiles = options.max_tiles.or(state.settings.max_tiles.filter(|_| !options.low_detail));
    let decode_and_cut = move || {
        let image = match file {
            ImageFile::DataUrl(url) => Image::from_data_url(&url)?,
            ImageFile::Fetched(bytes, _permit) => Image::decode(&bytes)?,
        };
        presence.check()?;
        Ok(tiling.cut(&image.with_options(options))?)
    };
    threads::run_in_turn(&state.decoding, decode_and_cut).await?
}
