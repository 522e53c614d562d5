//! The rows of a Parquet file, each as the text of a JSON object.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::Result;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::data_type::Decimal;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::ColumnDescPtr;
use serde_json::Value;

use super::padding::holds_tools;
use super::typed;

/// The levels that Parquet puts between a list and its items.
const LIST_LEVELS: [&str; 4] = ["list", "element", "item", "array"];

pub(super) fn rows(path: &Path) -> Result<Vec<String>> {
    let reader = SerializedFileReader::new(File::open(path)?)?;
    let columns = reader.metadata().file_metadata().schema_descr().columns().iter().map(|column| {
        let names = column.path().parts().iter().enumerate();
        let names = names.filter(|(at, name)| *at == 0 || !LIST_LEVELS.contains(&name.as_str()));
        (Vec::from_iter(names.map(|(_, name)| name.as_str())).join("\0"), column.clone())
    });
    let columns = Columns(columns.collect());
    reader.into_iter().map(|row| Ok(columns.object(&row?, &[]))).collect()
}

/// By their paths. They have the types that a field does not tell.
struct Columns(BTreeMap<String, ColumnDescPtr>);

impl Columns {
    fn object(&self, row: &Row, path: &[&str]) -> String {
        let drops_nulls = holds_tools(path);
        let fields = row.get_column_iter().filter(|(_, field)| !(drops_nulls && **field == Field::Null));
        let fields = fields
            .map(|(name, field)| format!("{}:{}", Value::from(&**name), self.value(field, &[path, &[name]].concat())));
        format!("{{{}}}", Vec::from_iter(fields).join(","))
    }

    fn value(&self, field: &Field, path: &[&str]) -> String {
        let column = || self.0.get(&path.join("\0"));
        let counts_nanoseconds = |column: &ColumnDescPtr| {
            matches!(column.logical_type_ref(), Some(LogicalType::Timestamp { unit: TimeUnit::NANOS, .. }))
        };
        match field {
            Field::Group(row) => self.object(row, path),
            Field::ListInternal(list) => {
                format!("[{}]", Vec::from_iter(list.elements().iter().map(|item| self.value(item, path))).join(","))
            }
            Field::Float(number) => typed::short_float(*number),
            Field::Double(number) => typed::float(*number),
            Field::Decimal(number) => {
                // The library cannot write one whose digits are all decimals.
                let wider = Decimal::from_bytes(number.data().to_vec().into(), number.precision() + 1, number.scale());
                Value::from(Field::Decimal(wider).to_string().trim_end_matches('.')).to_string()
            }
            Field::Long(time) if column().is_some_and(counts_nanoseconds) => {
                Field::TimestampMicros(time.div_euclid(1000)).to_json_value().to_string()
            }
            Field::Str(text) if column().is_some_and(|column| column.converted_type() == ConvertedType::JSON) => {
                typed::parsed(text)
            }
            Field::Bytes(bytes) => typed::bytes(bytes.data()),
            field => field.to_json_value().to_string(),
        }
    }
}
