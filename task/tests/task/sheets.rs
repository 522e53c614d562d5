//! What spreadsheets put among the data, and the data that only looks like it.

use stagger_task::data::{Use, numbers};

use crate::data::read_as;

/// The answers, or the refusal. `|` ends a line.
fn read(name: &str, text: &str) -> String {
    let read = read_as(name, text.replace('|', "\r\n"), "", Use::Score);
    read.map_or_else(|error| error, |(data, _)| Vec::from_iter(data.train.into_iter().map(|row| row.answer)).join("|"))
}

fn assert_refused(text: &str, expected: &str) {
    let message = read("a.csv", text);
    assert!(message.contains(expected), "{text}: {message}");
}

#[test]
fn a_row_that_sums_up_the_others_is_left_out_and_one_that_seems_to_is_refused() {
    for (text, answers) in [
        ("prompt,answer|a,1|b,2|Total,3", "1|2"),
        ("answer,prompt|1,a|2,b|3,GRAND TOTAL:|1.5,Average", "1|2"),
        ("id,prompt,answer|1,a,1|2,b,2|Sum,,3", "1|2"),
        ("prompt,answer|a,1|b,2|Subtotal,3|c,4|d,5|Subtotal,9|Total,12", "1|2|4|5"),
        ("prompt;answer|a;1.000,5|b;2,25|Summe;1.002,75", "1000.5|2.25"),
        ("prompt,answer|a,1|b,2|,3", "1|2"),
        ("id,prompt,answer|1,a,3|2,b,4|3,c,5|4,Sum,12", "3|4|5"),
        ("prompt,answer|a,3|b,4|Total of 3 and 4?,7", "3|4|7"),
        ("prompt,answer|sum,3|total,5|mean,4|cat,3|dog,3|sum,3", "3|5|4|3|3|3"),
        ("prompt,answer|Dog,Hund|Total,Gesamt", "Hund|Gesamt"),
        ("prompt,answer|1,2|2,4|3,6", "2|4|6"),
    ] {
        assert_eq!(read("a.csv", text), answers, "{text}");
    }
    assert_refused("prompt,answer|a,1|b,x|Total,2", "row 4 looks like a totals row");
}

#[test]
fn a_row_of_units_is_refused_and_a_first_answer_in_words_is_not() {
    for units in [",kg", "-,-", "(text),[m]", "text,km/h", "string,int", "question,result"] {
        assert_refused(&format!("prompt,answer|{units}|a,1|b,2"), "row 2 looks like a row of units");
    }
    assert_refused("prompt,answer|(English),(German)|dog,Hund", "row of units");
    assert_eq!(read("a.csv", "prompt,answer|The unit of mass?,kg|a,1|b,2"), "kg|1|2");
    assert_eq!(read("a.csv", "prompt,answer|(a),(b)|(c),(d)"), "(b)|(d)");
}

#[test]
fn an_error_value_is_refused_in_a_column_that_is_read() {
    for error in ["#DIV/0!", "#N/A", "#NAME?", "#WERT!", "#¡VALOR!", "Err:502"] {
        assert_refused(&format!("prompt,answer|a,x|b,{error}"), "row 3, column `answer`: `");
        assert_refused(&format!("prompt,answer|a,x|{error},y"), "is a spreadsheet's error value");
    }
    assert_eq!(read("a.csv", "prompt,answer,ratio|Why #N/A?,#1,#DIV/0!|b,#FFF,"), "#1|#FFF");
}

#[test]
fn what_may_be_a_mangled_number_is_refused_only_among_plain_numbers() {
    for (cell, cause) in [
        ("(7)", "may mean minus 7"),
        ("\"($1,200.50)\"", "may mean minus $1,200.50"),
        ("7-", "may mean minus 7"),
        ("$(7.00)", "may mean minus 7.00"),
        ("$-", "missing answer"),
        ("NA", "missing answer"),
        ("1.23457E+11", "lost digits"),
        ("2-Jan", "became a date"),
        ("=B2+1", "is a formula"),
        ("\"2,5\"", "decimal comma"),
    ] {
        assert_refused(&format!("prompt,answer|a,12|b,{cell}|c,-3"), cause);
        assert_eq!(
            read("a.csv", &format!("prompt,answer|a,\\pi|b,{cell}|c,3")),
            format!("\\pi|{}|3", cell.trim_matches('"'))
        );
    }
    assert_refused("prompt;answer|a;1,5|b;(2,5)", "may mean minus 2,5");
    assert!(read("a.tsv", "prompt\tanswer|a\t1,5|b\t2,5").contains("decimal comma"));
    assert_eq!(read("a.csv", "prompt,answer|a,5|b,\"(1, 2)\"|c,\"(1,2)\"|d,(7)"), "5|(1, 2)|(1,2)|(7)");
    assert_eq!(read("a.csv", "prompt,answer|a,(1)|b,(2)"), "(1)|(2)");
    assert_eq!(read("a.csv", "prompt,answer|a,−5|b,４２"), "-5|42");
}

#[test]
fn with_semicolons_the_other_answers_must_say_what_a_point_marks() {
    for cells in ["1.200|b;7", "-1.200 €", "1.200|b;2,5|c;2.5"] {
        assert_refused(&format!("prompt;answer|a;{cells}"), "row 2, column `answer`: the point in `1.200` could mark");
    }
    assert_eq!(read("a.csv", "prompt;answer|a;1.200|b;0.125"), "1.200|0.125");
    assert_eq!(read("a.csv", "prompt;answer|a;1.200|b;3.000.000"), "1200|3000000");
    assert_eq!(read("a.csv", "prompt,answer|a,1.200|b,7"), "1.200|7");
}

#[test]
fn a_typed_file_s_padding_and_fence_are_no_part_of_its_prompts() {
    let prompts = |name: &str, text: &str| read_as(name, text, "", Use::Complete).unwrap().1;
    assert_eq!(prompts("a.csv", "```csv\nid, prompt\n1, a\n2, \"b, c\"\n3, \" d\"\n```\n"), ["a", "b, c", " d"]);
    assert_eq!(prompts("a.csv", "id,prompt\n1, a"), [" a"]);
    assert_eq!(prompts("a.tsv", "prompt\na, b"), ["a, b"]);
    let (data, _) = read_as("a.csv", "Prompt,Ground Truth,Data Source\na,1, sums ", "", Use::Score).unwrap();
    assert_eq!((&*data.train[0].answer, &*data.train[0].source), ("1", "sums"));
}

#[test]
fn both_of_a_study_s_columns_are_read_as_numbers() {
    let read = |text: &str| {
        let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
        std::fs::write(&file, text.replace('|', "\n")).unwrap();
        numbers(&file.path().to_str().unwrap().parse().unwrap(), ["proxy", "gold"])
            .map_err(|error| format!("{error:#}"))
    };
    for text in ["proxy;gold|1.200;1,250|0,5;2,5", "proxy\tgold\tid|1200\t1,250\ta|0,5\t2,5\tb|1200,5\t3,75\t"] {
        assert_eq!(read(text).unwrap()[..2], [[1200.0, 1.25], [0.5, 2.5]], "{text}");
    }
    assert_eq!(read("id,proxy,gold|a,1,2|b,3,4|Total,4,6").unwrap().len(), 2);
    assert!(read("proxy;gold|1.200;1|7;2").unwrap_err().contains("column `proxy`: the point"));
}
