//! The rows of an Arrow file, each as the text of a JSON object.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{Array, make_array};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder, make_encoder,
};
use arrow_schema::{ArrowError, DataType, FieldRef};

use super::padding::holds_tools;
use super::typed;

/// Arrow has a format for files, which Feather uses, and one for streams, which the `datasets` library saves.
pub(super) fn rows(path: &Path) -> Result<Vec<String>> {
    let batches: Vec<_> = match FileReader::try_new(File::open(path)?, None) {
        Ok(file) => file.collect::<Result<_, _>>()?,
        Err(_) => StreamReader::try_new_buffered(File::open(path)?, None)?.collect::<Result<_, _>>()?,
    };
    let mut rows = Vec::new();
    for batch in batches {
        let builder = WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(AsFromParquet));
        let mut writer = builder.build::<_, LineDelimited>(Vec::new());
        writer.write(&batch)?;
        rows.extend(String::from_utf8(writer.into_inner())?.lines().map(str::to_owned));
    }
    Ok(rows)
}

/// Writes the values that Arrow's own JSON writer would lose, refuse or write otherwise.
#[derive(Debug)]
struct AsFromParquet;

static WITHOUT_NULLS: LazyLock<EncoderOptions> =
    LazyLock::new(|| EncoderOptions::default().with_encoder_factory(Arc::new(AsFromParquet)));

impl EncoderFactory for AsFromParquet {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        if options.explicit_nulls() && holds_tools(&[field.name()]) {
            return make_encoder(field, array, &WITHOUT_NULLS).map(Some);
        }
        let is_json = innermost(field).extension_type_name() == Some("arrow.json");
        let json: Box<dyn Fn(usize) -> String + 'a> = match array.data_type() {
            DataType::Utf8 if is_json => Box::new(|at| typed::parsed(array.as_string::<i32>().value(at))),
            DataType::LargeUtf8 if is_json => Box::new(|at| typed::parsed(array.as_string::<i64>().value(at))),
            DataType::Binary => Box::new(|at| typed::bytes(array.as_binary::<i32>().value(at))),
            DataType::LargeBinary => Box::new(|at| typed::bytes(array.as_binary::<i64>().value(at))),
            DataType::BinaryView => Box::new(|at| typed::bytes(array.as_binary_view().value(at))),
            DataType::Float32 => Box::new(|at| typed::short_float(array.as_primitive::<Float32Type>().value(at))),
            DataType::Float64 => Box::new(|at| typed::float(array.as_primitive::<Float64Type>().value(at))),
            // The writer knows no zone by its name, and the instant is the same in any.
            DataType::Timestamp(unit, Some(zone)) if !zone.starts_with(['+', '-']) => {
                let in_utc =
                    array.to_data().into_builder().data_type(DataType::Timestamp(*unit, Some("+00:00".into())));
                let times = each_as_json(field, &make_array(in_utc.build()?), options)?;
                Box::new(move |at| times[at].clone())
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(Box::new(Written(json)), array.nulls().cloned())))
    }
}

/// The writer gives a list's own field with its items.
fn innermost(field: &FieldRef) -> &FieldRef {
    match field.data_type() {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => innermost(item),
        _ => field,
    }
}

fn each_as_json(field: &FieldRef, array: &dyn Array, options: &EncoderOptions) -> Result<Vec<String>, ArrowError> {
    let mut encoder = make_encoder(field, array, options)?;
    let json = |at: usize| {
        let mut json = Vec::new();
        encoder.encode(at, &mut json);
        String::from_utf8_lossy(&json).into_owned()
    };
    Ok((0..array.len()).map(json).collect())
}

struct Written<'a>(Box<dyn Fn(usize) -> String + 'a>);

impl Encoder for Written<'_> {
    fn encode(&mut self, at: usize, out: &mut Vec<u8>) {
        out.extend(self.0(at).bytes());
    }
}
