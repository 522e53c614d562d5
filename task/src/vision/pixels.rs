//! From an image's file to the pixels that Pillow and transformers' processors give it.

use std::io::{self, BufReader, Cursor, Read};
use std::panic::catch_unwind;

use anyhow::{Context, Result, anyhow, ensure};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use mozjpeg::{ColorSpace, Decompress};

/// Both are checked before anything is decoded.
pub const MAX_FILE_BYTES: usize = 32 << 20;
const MAX_PIXELS: u64 = 8192 * 8192;
const THUMBNAIL_SIDE: u32 = 256;

/// Turned as its EXIF data says, and on white where it is transparent.
pub fn decode(file: &[u8]) -> Result<RgbImage> {
    const BROKEN: &str = "the image is broken";
    ensure!(file.len() <= MAX_FILE_BYTES, "the image's file is larger than the limit of {MAX_FILE_BYTES} bytes");
    let format = image::guess_format(file).ok().filter(ImageFormat::reading_enabled);
    let format = format.context("the image is not a PNG, JPEG, WebP, GIF, BMP or TIFF file")?;
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().context(BROKEN)?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "the image has {width} by {height} pixels, and the limit is {MAX_PIXELS} in all; make it smaller"
    );
    let orientation = decoder.orientation().context(BROKEN)?;
    let mut image = match format {
        ImageFormat::Jpeg => decode_jpeg(file).context(BROKEN)?.into(),
        _ => DynamicImage::from_decoder(decoder).context(BROKEN)?,
    };
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image[(x, y)].0;
        [red, green, blue].map(|value| 255 - times(255 - value, alpha)).into()
    }))
}

/// Of two numbers for which 255 is 1.
fn times(a: u8, b: u8) -> u8 {
    ((u32::from(a) * u32::from(b) + 127) / 255) as u8
}

/// At the end of its input, libjpeg would fill the rest of the image with grey.
struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::InvalidData.into())
    }
}

/// JPEG decoders may round differently, and this is the one that Pillow has.
fn decode_jpeg(file: &[u8]) -> Result<RgbImage> {
    let decode = || {
        let jpeg = Decompress::new_reader(BufReader::new(file.chain(CutShort)))?;
        let (width, height) = jpeg.size();
        let is_printed = matches!(jpeg.color_space(), ColorSpace::JCS_CMYK | ColorSpace::JCS_YCCK);
        let space = if is_printed { ColorSpace::JCS_CMYK } else { ColorSpace::JCS_RGB };
        let mut values = jpeg.to_colorspace(space)?.read_scanlines::<u8>()?;
        if is_printed {
            // Each ink is stored as the light that it leaves.
            values = values.as_chunks().0.iter().flat_map(|&[c, m, y, k]| [c, m, y].map(|ink| times(ink, k))).collect();
        }
        RgbImage::from_raw(width as u32, height as u32, values).context("it has too few pixels")
    };
    // libjpeg reports an error by unwinding.
    catch_unwind(decode).map_err(|cause| anyhow!(cause.downcast_ref::<String>().cloned().unwrap_or_default()))?
}

/// A small JPEG of it, for people.
pub fn thumbnail(file: &[u8]) -> Result<Vec<u8>> {
    let mut image = DynamicImage::from(decode(file)?);
    if image.width().max(image.height()) > THUMBNAIL_SIDE {
        image = image.thumbnail(THUMBNAIL_SIDE, THUMBNAIL_SIDE);
    }
    let mut jpeg = Vec::new();
    image.write_with_encoder(JpegEncoder::new_with_quality(&mut jpeg, 90))?;
    Ok(jpeg)
}
