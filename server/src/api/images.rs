//! The images of a request: from data or an allowed host, decoded one at a time, and held within a limit.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use halfbyte::Image;
use halfbyte::internal::fetch_media;
use halfbyte_core::image::{MAX_IMAGE_BYTES, MAX_TILES, Tile, check_count};
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};
use crate::state::AppState;

/// An image that a message names.
pub struct ImageSource {
    field: String,
    url: String,
    max_tiles: Option<usize>,
}

impl ImageSource {
    /// From a part of the type `image_url`.
    pub fn take(state: &AppState, part: &mut Fields) -> ApiResult<Self> {
        let field = part.path("image_url");
        state.model.prompter().pictures().map_err(|error| ApiError::from(error).about(&part.path("type")))?;
        let mut image = match part.require("image_url")? {
            serde_json::Value::String(url) => return Ok(Self { field, url, max_tiles: None }),
            object => Fields::at(&field, object)?,
        };
        let is_low = image.take::<String>("detail")?.as_deref() == Some("low");
        let url = image.require("url")?;
        let max_tiles = image.within("max_dynamic_patch", 1..=MAX_TILES)?;
        Ok(Self { field, url, max_tiles: max_tiles.or(is_low.then_some(1)) })
    }
}

/// Each image's tiles, and the permits to hold them.
pub fn load(state: &AppState, images: Vec<ImageSource>) -> ApiResult<(Vec<Vec<Tile>>, Vec<OwnedSemaphorePermit>)> {
    check_count(images.len()).map_err(|error| ApiError::from(error).about("messages"))?;
    let deadline = Instant::now() + state.settings.client_timeout;
    let mut all = Vec::new();
    let mut permits = Vec::new();
    let mut tokens = 0;
    for image in images {
        let tiles = cut(state, &image, deadline).map_err(|error| ApiError::from(error).about(&image.field))?;
        tokens += tiles.iter().map(|tile| tile.tokens).sum::<usize>();
        let context = state.model.session_len();
        if tokens > context {
            let problem =
                format!("the images take at least {tokens} tokens, but the context holds {context}; send fewer");
            return Err(ApiError::too_long("messages", problem));
        }
        permits.push(Arc::clone(&state.tiles).try_acquire_many_owned(tiles.len() as u32).map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the server holds as many images as it can; try again shortly")
                .code("rate_limit_exceeded")
        })?);
        all.push(tiles);
    }
    Ok((all, permits))
}

fn cut(
    state: &AppState,
    ImageSource { url, max_tiles, .. }: &ImageSource,
    deadline: Instant,
) -> halfbyte::Result<Vec<Tile>> {
    let is_data = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let fetched =
        (!is_data).then(|| fetch_media(url, &state.settings.media_hosts, MAX_IMAGE_BYTES, deadline)).transpose()?;
    // Images are decoded one at a time, because a few kilobytes can decode to half a gigabyte.
    let _guard = state.decoding.lock().unwrap_or_else(PoisonError::into_inner);
    let image = fetched.map_or_else(|| Image::from_data_url(url), |bytes| Image::decode(&bytes))?;
    let tiling = state.model.prompter().pictures()?.tiling;
    // A model that does not tile has nothing to choose.
    let can_tile = tiling.tiles.1 > 1;
    Ok(tiling.cut(&image, if can_tile { *max_tiles } else { None }))
}
