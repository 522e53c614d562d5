//! Parquet and Arrow files, each row as the text of a JSON object.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use anyhow::Result;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_json::writer::{LineDelimited, WriterBuilder};
use arrow_schema::DataType;
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader as _, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::Value;

/// The levels that Parquet puts between a list and its items.
const LIST_LEVELS: [&str; 4] = ["list", "element", "item", "array"];

/// A table gives each tool the fields of all the others too, as nulls, which a template would show to the model.
fn holds_tools(path: &[&str]) -> bool {
    path.first() == Some(&"tools") || path.contains(&"tool_calls")
}

pub(super) fn from_parquet(path: &Path) -> Result<Vec<String>> {
    let reader = SerializedFileReader::new(File::open(path)?)?;
    let columns = reader.metadata().file_metadata().schema_descr().columns().iter();
    let json = columns.filter(|column| column.converted_type() == ConvertedType::JSON).map(|column| {
        let names = column.path().parts().iter().enumerate();
        names.filter(|(at, name)| *at == 0 || !LIST_LEVELS.contains(&name.as_str())).map(|(_, n)| n.clone()).collect()
    });
    let parquet = Parquet { json: json.collect() };
    reader.into_iter().map(|row| Ok(parquet.object(&row?, &[]).to_string())).collect()
}

struct Parquet {
    /// The paths of the fields whose type is JSON.
    json: BTreeSet<Vec<String>>,
}

impl Parquet {
    fn object(&self, row: &Row, path: &[&str]) -> Value {
        let drops_nulls = holds_tools(path);
        let fields = row.get_column_iter().filter(|(_, field)| !(drops_nulls && **field == Field::Null));
        fields.map(|(name, field)| (name.clone(), self.value(field, &[path, &[name]].concat()))).collect()
    }

    fn value(&self, field: &Field, path: &[&str]) -> Value {
        match field {
            Field::Group(row) => self.object(row, path),
            Field::ListInternal(list) => list.elements().iter().map(|item| self.value(item, path)).collect(),
            // Widening would turn 0.1 into 0.10000000149.
            Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
            Field::Decimal(_) => field.to_string().trim_end_matches('.').into(),
            Field::Str(text) if self.json.iter().any(|json| json == path) => parsed(text),
            // Some writers store text as plain bytes. Others, such as a picture's, become Base64.
            Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| field.to_json_value(), Value::from),
            field => field.to_json_value(),
        }
    }
}

fn parsed(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| json.into())
}

/// Arrow has a format for files, which Feather uses, and one for streams, which the `datasets` library saves.
pub(super) fn from_arrow(path: &Path) -> Result<Vec<String>> {
    let batches: Vec<_> = match FileReader::try_new(File::open(path)?, None) {
        Ok(file) => file.collect::<Result<_, _>>()?,
        Err(_) => StreamReader::try_new_buffered(File::open(path)?, None)?.collect::<Result<_, _>>()?,
    };
    let mut rows = Vec::new();
    for batch in batches {
        let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        writer.write(&batch)?;
        for row in serde_json::Deserializer::from_slice(&writer.into_inner()).into_iter::<Value>() {
            let mut row = row?;
            batch.schema().fields().iter().for_each(|field| retype(&mut row[field.name()], field, &[field.name()]));
            rows.push(row.to_string());
        }
    }
    Ok(rows)
}

/// Gives a value from Arrow's JSON writer the form that it has when read from Parquet.
fn retype(value: &mut Value, field: &arrow_schema::Field, path: &[&str]) {
    match (field.data_type(), &mut *value) {
        (_, Value::String(text)) if field.extension_type_name() == Some("arrow.json") => *value = parsed(text),
        (DataType::Binary | DataType::LargeBinary | DataType::BinaryView, Value::String(hex)) => {
            let bytes = (0..hex.len()).step_by(2).filter_map(|at| u8::from_str_radix(&hex[at..at + 2], 16).ok());
            if let Ok(text) = String::from_utf8(bytes.collect()) {
                *hex = text;
            }
        }
        (DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _), Value::Array(items)) => {
            items.iter_mut().for_each(|value| retype(value, item, path));
        }
        (DataType::Struct(fields), Value::Object(object)) => {
            object.retain(|_, value| !(value.is_null() && holds_tools(path)));
            for field in fields {
                if let Some(value) = object.get_mut(field.name()) {
                    retype(value, field, &[path, &[field.name()]].concat());
                }
            }
        }
        _ => {}
    }
}
