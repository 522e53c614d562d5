//! The formats of data files, as their names tell them.

/// By extension. Of two that lie side by side, the earlier is read.
pub(super) const FORMATS: [&str; 8] = ["parquet", "arrow", "feather", "jsonl", "ndjson", "json", "csv", "tsv"];
const COMPRESSIONS: [&str; 6] = ["gz", "gzip", "bz2", "xz", "zst", "zstd"];
/// Too large for any float, so that a reader of JSON takes it for infinity.
pub(super) const INFINITY: &str = "1e999";

/// By the extension, or by the one before that of a compression.
pub(super) fn format_of(path: &str) -> Option<&'static str> {
    let name = path.to_lowercase();
    let extension = name.rsplit('.').take(name.matches('.').count()).find(|part| !COMPRESSIONS.contains(part))?;
    FORMATS.into_iter().find(|format| *format == extension)
}

pub(super) fn is_workbook(path: &str) -> bool {
    [".xlsx", ".xls", ".ods", ".numbers"].iter().any(|extension| path.to_lowercase().ends_with(extension))
}

/// A file's name without the extensions of its format and its compression.
pub(super) fn without_format(mut name: &str) -> &str {
    for extensions in [&COMPRESSIONS[..], &FORMATS] {
        let split = name.rsplit_once('.').filter(|(_, extension)| extensions.contains(&&*extension.to_lowercase()));
        name = split.map_or(name, |(stem, _)| stem);
    }
    name
}
