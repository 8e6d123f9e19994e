//! Cuts a question's images into tiles.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use halfbyte_core::image::{Image, Tile, Tiling};
use halfbyte_core::{Error, Result};
use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    /// `Picture` in `src/worker/picture.ts`.
    pub type Picture;

    #[wasm_bindgen(method, getter)]
    fn place(this: &Picture) -> String;

    #[wasm_bindgen(method, getter, js_name = lowDetail)]
    fn low_detail(this: &Picture) -> bool;

    #[wasm_bindgen(method, getter)]
    fn bytes(this: &Picture) -> Vec<u8>;

    #[wasm_bindgen(method, js_name = inSrgb)]
    async fn in_srgb(this: &Picture) -> JsValue;
}

/// The tiles of the last images, by a hash of their files. Every turn sends them again, and a photo is slow to decode.
#[derive(Default)]
pub struct TileCache(HashMap<u64, Vec<Tile>>);

impl TileCache {
    pub async fn cut(&mut self, tiling: Tiling, pictures: &[Picture]) -> Result<Vec<Vec<Tile>>> {
        let earlier = std::mem::take(&mut self.0);
        let mut all = Vec::new();
        for picture in pictures {
            let bytes = picture.bytes();
            let max_tiles = picture.low_detail().then_some(1);
            let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((&bytes, max_tiles));
            let tiles = match earlier.get(&key) {
                Some(tiles) => tiles.clone(),
                None => tiling.cut(&decode(picture, &bytes).await?, max_tiles),
            };
            self.0.insert(key, tiles.clone());
            all.push(tiles);
        }
        Ok(all)
    }
}

/// The core decodes first, so that the browser never decodes an image that is over the limits.
async fn decode(picture: &Picture, bytes: &[u8]) -> Result<Image> {
    let image = Image::decode(bytes).map_err(|error| Error::Request(format!("`{}`: {error}", picture.place())))?;
    let redrawn = picture.in_srgb().await.dyn_into::<Uint8Array>().ok();
    Ok(redrawn.and_then(|png| Image::decode(&png.to_vec()).ok()).unwrap_or(image))
}
