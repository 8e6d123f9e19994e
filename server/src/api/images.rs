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
use crate::served::Served;

/// An image that a message names.
pub struct Named {
    field: String,
    url: String,
    most_tiles: Option<usize>,
}

impl Named {
    /// From a part of the type `image_url`.
    pub fn take(served: &Served, part: &mut Fields) -> ApiResult<Self> {
        let field = part.path("image_url");
        served.model.prompter().pictures().map_err(|error| ApiError::from(error).about(&part.path("type")))?;
        let mut image = match part.require("image_url")? {
            serde_json::Value::String(url) => return Ok(Self { field, url, most_tiles: None }),
            object => Fields::at(&field, object)?,
        };
        let is_low = image.take::<String>("detail")?.as_deref() == Some("low");
        let (url, most_tiles) = (image.require("url")?, image.within("max_dynamic_patch", 1..=MAX_TILES)?);
        Ok(Self { field, url, most_tiles: most_tiles.or(is_low.then_some(1)) })
    }
}

/// Each image's tiles, and their room among those that the server holds.
pub fn load(served: &Served, images: Vec<Named>) -> ApiResult<(Vec<Vec<Tile>>, Vec<OwnedSemaphorePermit>)> {
    check_count(images.len()).map_err(|error| ApiError::from(error).about("messages"))?;
    let deadline = Instant::now() + served.settings.client_timeout;
    let (mut all, mut rooms, mut tokens) = (Vec::new(), Vec::new(), 0);
    for image in images {
        let tiles = cut(served, &image, deadline).map_err(|error| ApiError::from(error).about(&image.field))?;
        tokens += tiles.iter().map(|tile| tile.tokens).sum::<usize>();
        let context = served.model.session_len();
        if tokens > context {
            let problem =
                format!("the images take at least {tokens} tokens, but the context holds {context}; send fewer");
            return Err(ApiError::too_long("messages", problem));
        }
        rooms.push(Arc::clone(&served.tile_room).try_acquire_many_owned(tiles.len() as u32).map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the server holds as many images as it can; try again shortly")
                .code("rate_limit_exceeded")
        })?);
        all.push(tiles);
    }
    Ok((all, rooms))
}

fn cut(served: &Served, Named { url, most_tiles, .. }: &Named, deadline: Instant) -> halfbyte::Result<Vec<Tile>> {
    let is_data = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let fetched =
        (!is_data).then(|| fetch_media(url, &served.settings.media_hosts, MAX_IMAGE_BYTES, deadline)).transpose()?;
    // A few kilobytes can decode to half a gigabyte.
    let _turn = served.decoding.lock().unwrap_or_else(PoisonError::into_inner);
    let image = fetched.map_or_else(|| Image::from_data_url(url), |bytes| Image::decode(&bytes))?;
    let tiling = served.model.prompter().pictures()?.tiling;
    // A model that does not tile has nothing to choose.
    Ok(tiling.cut(&image, most_tiles.filter(|_| tiling.tiles.1 > 1)))
}
