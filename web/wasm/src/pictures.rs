//! Cuts a question's images into tiles.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use halfbyte_core::image::{Image, ImageOptions, Tile, Tiling};
use halfbyte_core::{Error, Result};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    /// `Picture` in `src/worker/picture.ts`.
    pub type Picture;

    #[wasm_bindgen(method, getter)]
    fn place(this: &Picture) -> String;

    #[wasm_bindgen(method, getter, js_name = lowDetail)]
    fn low_detail(this: &Picture) -> bool;

    #[wasm_bindgen(method, getter, js_name = minPixels)]
    fn min_pixels(this: &Picture) -> Option<usize>;

    #[wasm_bindgen(method, getter, js_name = maxPixels)]
    fn max_pixels(this: &Picture) -> Option<usize>;

    /// Its file, or the text of its `data:` URL.
    #[wasm_bindgen(method, getter)]
    fn bytes(this: &Picture) -> Vec<u8>;

    /// Gives `Pixels`, or throws an `Error` that says why not.
    #[wasm_bindgen(method, catch)]
    async fn decode(this: &Picture) -> Result<JsValue, JsValue>;

    /// `Pixels` in `src/worker/decoder.ts`.
    type Pixels;

    #[wasm_bindgen(method, getter)]
    fn width(this: &Pixels) -> u32;

    #[wasm_bindgen(method, getter)]
    fn rgb(this: &Pixels) -> Vec<u8>;
}

/// The tiles of the last images, by a hash of their files. Every turn sends them again, and a photo is slow to decode.
#[derive(Default)]
pub struct TileCache(HashMap<u64, Vec<Tile>>);

impl TileCache {
    pub async fn cut(&mut self, tiling: Tiling, pictures: &[Picture]) -> Result<Vec<Vec<Tile>>> {
        let earlier = std::mem::take(&mut self.0);
        let mut all = Vec::new();
        for picture in pictures {
            let mut options = ImageOptions::default();
            options.low_detail = picture.low_detail();
            options.min_pixels = picture.min_pixels();
            options.max_pixels = picture.max_pixels();
            let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((picture.bytes(), options));
            let tiles = match earlier.get(&key) {
                Some(tiles) => tiles.clone(),
                None => tiling
                    .cut(&decode(picture).await?.with_options(options))
                    .map_err(|error| refusal(picture, error))?,
            };
            self.0.insert(key, tiles.clone());
            all.push(tiles);
        }
        Ok(all)
    }
}

async fn decode(picture: &Picture) -> Result<Image> {
    let explain = |thrown: JsValue| refusal(picture, String::from(thrown.unchecked_into::<js_sys::Error>().message()));
    let decoded = picture.decode().await.map_err(explain)?;
    let pixels: Pixels = decoded.unchecked_into();
    Image::from_rgb(pixels.width(), pixels.rgb()).ok_or_else(|| refusal(picture, "the image has no pixels"))
}

fn refusal(picture: &Picture, problem: impl std::fmt::Display) -> Error {
    Error::Request(format!("`{}`: {problem}", picture.place()))
}
