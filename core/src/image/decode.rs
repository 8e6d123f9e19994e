//! Decodes an image to what a person would see: upright, in sRGB, and on white where it is transparent.

use std::io::Cursor;
use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use super::options::ImageOptions;
use crate::{Error, Result};

/// The largest image file.
pub const MAX_IMAGE_BYTES: usize = 32 << 20;
const MAX_PIXELS: u64 = 64 << 20;
const MAX_SIDE: u32 = 1 << 16;
/// What a PNG may keep beside its pixels. Its colour profile is compressed, and can grow a thousand times.
const MAX_PNG_METADATA_BYTES: u64 = 3 * MAX_IMAGE_BYTES as u64;
/// A GIF's frame has a size of its own, which the check of the image's size does not see.
const MAX_FRAME_BYTES: u64 = 4 * MAX_PIXELS;
const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// A picture for a vision model. Clones share its pixels.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    pub(super) pixels: Arc<RgbImage>,
    pub(super) options: ImageOptions,
}

impl std::fmt::Debug for Image {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Image({} × {})", self.pixels.width(), self.pixels.height())
    }
}

impl Image {
    /// Decodes a PNG, JPEG, WebP or GIF file of up to 32 MiB and 67 megapixels. An animation gives its first frame.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_IMAGE_BYTES {
            return Err(too_large());
        }
        let format = image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format));
        let format = format.ok_or_else(|| refuse("is not PNG, JPEG, WebP or GIF; save it as one of those"))?;
        let damaged = |cause: image::ImageError| {
            refuse(&format!("cannot be decoded: {}; save it again", cause.to_string().trim_end()))
        };
        let mut limits = Limits::default();
        limits.max_alloc = Some(if format == ImageFormat::Png { MAX_PNG_METADATA_BYTES } else { MAX_FRAME_BYTES });
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        reader.limits(limits);
        let mut decoder = reader.into_decoder().map_err(damaged)?;
        let (width, height) = decoder.dimensions();
        check_size(width, height)?;
        if format == ImageFormat::Jpeg && !has_end_marker(bytes) {
            return Err(refuse("is cut short; copy it again"));
        }

        // Viewers show an image whose metadata is damaged, so this does too.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let profile = decoder.icc_profile().ok().flatten();
        let decoded = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        let mut upright = DynamicImage::ImageRgb8(flatten(decoded, profile));
        upright.apply_orientation(orientation);
        Ok(Self::new(upright.into_rgb8()))
    }

    fn new(pixels: RgbImage) -> Self {
        Self { pixels: Arc::new(pixels), options: ImageOptions::default() }
    }

    /// The same picture, which a model is to see as `options` say.
    pub fn with_options(self, options: ImageOptions) -> Self {
        Self { options, ..self }
    }

    /// The width, and the pixels row by row at three bytes each.
    #[doc(hidden)]
    pub fn as_rgb(&self) -> (u32, &[u8]) {
        (self.pixels.width(), self.pixels.as_raw())
    }

    /// The inverse of [`Self::as_rgb`].
    #[doc(hidden)]
    pub fn from_rgb(width: u32, rgb: Vec<u8>) -> Option<Self> {
        let height = (rgb.len() / 3).checked_div(width as usize)?;
        RgbImage::from_raw(width, height.try_into().ok()?, rgb).map(Self::new)
    }

    /// Decodes a `data:` URL in base 64, whatever type it claims.
    #[doc(hidden)]
    pub fn from_data_url(url: &str) -> Result<Self> {
        Self::decode(&file_in_data_url(url)?)
    }
}

/// The bytes that a `data:` URL holds in base 64. It takes all that a browser's `atob` does, and partial padding too.
pub fn file_in_data_url(url: &str) -> Result<Vec<u8>> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true),
    );
    let parts = url.split_once(',').filter(|(kind, _)| kind.to_ascii_lowercase().ends_with(";base64"));
    let (_, text) = parts.ok_or_else(|| refuse("must be written like data:image/png;base64,…"))?;
    let encoded = Vec::from_iter(text.bytes().filter(|byte| !byte.is_ascii_whitespace()));
    if encoded.len() / 4 > MAX_IMAGE_BYTES.div_ceil(3) {
        return Err(too_large());
    }
    LENIENT.decode(encoded).map_err(|cause| refuse(&format!("is not in base 64: {cause}")))
}

/// Refuses an image that is empty, or larger than a file may hold.
pub fn check_size(width: u32, height: u32) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    if pixels == 0 {
        return Err(refuse(&format!("has {width} × {height} pixels, and so shows nothing")));
    }
    if pixels > MAX_PIXELS || width.max(height) > MAX_SIDE {
        return Err(refuse(&format!(
            "has {width} × {height} pixels, and the limit is {MAX_PIXELS} with {MAX_SIDE} to a side; scale it down"
        )));
    }
    Ok(())
}

pub(super) fn refuse(problem: &str) -> Error {
    Error::Request(format!("the image {problem}"))
}

fn too_large() -> Error {
    refuse(&format!("is over the limit of {MAX_IMAGE_BYTES} bytes; scale it down"))
}

/// Whether a JPEG is whole, since the decoder would fill the rest with grey. Segments are skipped, because one may hold
/// a thumbnail with an end marker of its own.
fn has_end_marker(mut jpeg: &[u8]) -> bool {
    jpeg = jpeg.get(2..).unwrap_or_default();
    while let [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] = *jpeg {
        jpeg = jpeg.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    jpeg.windows(2).any(|bytes| bytes == [0xFF, 0xD9])
}

/// Converts to sRGB, and composites on white. A copy of the pixels can be a quarter of a gigabyte, so it makes few.
fn flatten(decoded: DynamicImage, profile: Option<Vec<u8>>) -> RgbImage {
    if profile.is_none() && !decoded.color().has_alpha() {
        return decoded.into_rgb8();
    }
    let mut rgba = decoded.into_rgba8();
    if let Some(profile) = profile {
        to_srgb(&mut rgba, &profile);
    }
    let (width, height) = rgba.dimensions();
    let mut levels = rgba.into_raw();
    let pixels = levels.len() / 4;
    for pixel in 0..pixels {
        let [red, green, blue, alpha] = levels.as_chunks::<4>().0[pixel].map(u32::from);
        let on_white = [red, green, blue].map(|level| ((level * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
        levels.as_chunks_mut().0[pixel] = on_white;
    }
    levels.truncate(3 * pixels);
    levels.shrink_to_fit();
    RgbImage::from_raw(width, height, levels).expect("every pixel has three levels")
}

/// Applies an ICC profile. Phones save in Display P3, whose numbers look washed out if they are taken for sRGB.
#[cfg(not(target_arch = "wasm32"))]
fn to_srgb(rgba: &mut image::RgbaImage, profile: &[u8]) {
    use moxcms::{ColorProfile, DataColorSpace, Layout};

    let Ok(source) = ColorProfile::new_from_slice(profile) else { return };
    let transform_from =
        |layout| source.create_transform_8bit(layout, &ColorProfile::new_srgb(), Layout::Rgba, Default::default());
    let row_bytes = 4 * rgba.width() as usize;
    if source.color_space == DataColorSpace::Rgb
        && let Ok(transform) = transform_from(Layout::Rgba)
    {
        for row in rgba.chunks_mut(row_bytes) {
            let colours = row.to_vec();
            transform.transform(&colours, row).ok();
        }
    } else if source.color_space == DataColorSpace::Gray
        // An editor may leave a grey profile on a picture that it has coloured.
        && rgba.pixels().all(|pixel| pixel[0] == pixel[1] && pixel[1] == pixel[2])
        && let Ok(transform) = transform_from(Layout::GrayAlpha)
    {
        for row in rgba.chunks_mut(row_bytes) {
            let greys = Vec::from_iter(row.chunks(4).flat_map(|pixel| [pixel[0], pixel[3]]));
            transform.transform(&greys, row).ok();
        }
    }
}

/// Colour management would add a fifth to the package, and a browser can do it before the image gets here.
#[cfg(target_arch = "wasm32")]
fn to_srgb(_: &mut image::RgbaImage, _: &[u8]) {}

#[test]
fn a_data_url_may_be_written_in_any_way_that_atob_takes() {
    for text in ["YWJjZA==", "YWJjZA", "YWJjZA=", " YW\r\nJj\tZA\x0C==", "YWJjZB=="] {
        assert_eq!(file_in_data_url(&format!("DATA:;BASE64,{text}")).unwrap(), b"abcd", "{text:?}");
    }
    assert!(["YWJjZ", "YW-_", "%%%%"].iter().all(|text| file_in_data_url(&format!("data:;base64,{text}")).is_err()));
}
