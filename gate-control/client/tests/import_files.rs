//! Files as people and spreadsheets save them import like clean ones, or get a useful message.

use gate_control_client::import;
use model::api::{Code, NewGrant};
use model::limits;

const CLEAN: &str = "\
name,parent,owner,purpose,models,labels,budget,expires,review
search,,Zoë,\"Answers, with sources\",small|large,team=web|env=prod,100000,2027-01-31,7d
indexer,search,,,small,,2500,,
";

fn grants(file: impl AsRef<[u8]>) -> Vec<NewGrant> {
    import::parse(file.as_ref()).expect("it imports").into_iter().map(|row| row.grant).collect()
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, parts: &[&str]) {
    let message = import::parse(file.as_ref()).expect_err("it is refused").message;
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not in: {message}");
}

fn with_cell(column: &str, cell: &str) -> String {
    format!("name,owner,{column}\na,ana,\"{cell}\"\n")
}

#[test]
fn a_clean_file_gives_every_field() {
    let search = NewGrant {
        name: "search".into(),
        owner: Some("Zoë".into()),
        purpose: Some("Answers, with sources".into()),
        models: vec!["small".into(), "large".into()],
        labels: [("team".into(), "web".into()), ("env".into(), "prod".into())].into(),
        budget: Some(100_000),
        expires: Some("2027-01-31T00:00:00Z".into()),
        review: Some("7d".into()),
        ..NewGrant::default()
    };
    let indexer = NewGrant {
        name: "indexer".into(),
        parent: Some("search".into()),
        models: vec!["small".into()],
        budget: Some(2500),
        ..NewGrant::default()
    };
    assert_eq!(grants(CLEAN), [search, indexer]);
}

#[test]
fn other_ways_to_save_it_read_the_same() {
    let delimited = |by: &str| CLEAN.replace(',', by).replace(&format!("Answers{by}"), "Answers,");
    let (header, body) = CLEAN.split_once('\n').unwrap();
    for file in [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace('\n', "\n\n,,,\n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace("search,", " search\u{a0}, ").replace("2500", "\"2500\" "),
        CLEAN.replace("indexer,search", "indexer, \"search\""),
        CLEAN.replace("Answers, with", "Answers,\nwith"),
        delimited(";"),
        delimited("\t"),
        format!("sep=;\n{}", delimited(";")),
        format!("Grants,,,\nExported by Ana, in March\n\n{CLEAN}"),
        format!("{}\n{body}", header.to_uppercase().replace(',', " , ")),
        CLEAN.replace("indexer", &format!("{header}\nindexer")),
    ] {
        assert_eq!(grants(&file), grants(CLEAN), "{file:?}");
    }
    let utf16: Vec<_> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(grants(utf16), grants(CLEAN));
}

#[test]
fn json_lines_read_like_csv() {
    let file = concat!(
        r#"{"Name":"search","owner":"Zoë","purpose":"Answers, with sources","budget":1e5,"#,
        r#""models":["small","large"],"labels":{"team":"web","env":"prod"},"#,
        r#""expires":"31 Jan 2027","review":"7d","parent":null}"#,
        "\r\n\r\n",
        r#"{"name":"indexer","parent":"search","models":"small","budget":"2,500"}"#,
    );
    assert_eq!(grants(file), grants(CLEAN));
}

#[test]
fn parents_come_first_and_rows_keep_their_numbers() {
    let file = "Title\r\n\r\nname,parent,owner,purpose\r\n\
        c,a/b,,\"two\r\nlines\"\r\n\r\na/b\r\n,,,\r\nz,,ana\r\na,,ana\r\n";
    let rows = import::parse(file.as_bytes()).unwrap();
    let order: Vec<_> = rows.iter().map(|row| (row.row, row.grant.name.as_str())).collect();
    assert_eq!(order, [(8, "z"), (9, "a"), (6, "a/b"), (4, "c")]);
}

#[test]
fn formatted_budgets_keep_their_value() {
    for cell in ["1234000", "1,234,000", "1.234.000,00", "1\u{202f}234\u{202f}000", "1234000.0"] {
        assert_eq!(grants(with_cell("budget", cell))[0].budget, Some(1_234_000), "{cell}");
    }
    assert_eq!(grants(with_cell("budget", "1,234"))[0].budget, Some(1234));
    assert_eq!(grants(with_cell("budget", "2.500000E+03"))[0].budget, Some(2500));
    assert_eq!(grants(with_cell("budget", "0"))[0].budget, Some(0));
    assert_eq!(grants(with_cell("budget", "Unlimited"))[0].budget, None);
}

#[test]
fn doubtful_budgets_are_refused() {
    assert_refused(with_cell("budget", "1.234"), &["row 2", "\"1.234\"", "write 1234"]);
    assert_refused("name;owner;budget\na;ana;1,000", &["row 2", "\"1,000\"", "write 1000"]);
    assert_refused(with_cell("budget", "1.23E+11"), &["row 2", "rounded"]);
    assert_refused(with_cell("budget", "18446744073709551617"), &["row 2", "budget_tokens"]);
    for cell in ["-5", "12.5", "1.25E1", "1,23", "1000,000", "1,000,00", "N/A", "#REF!", "$100"] {
        assert_refused(with_cell("budget", cell), &["row 2", cell, "whole number"]);
    }
}

#[test]
fn dates_in_other_spellings_keep_their_value() {
    let expires = |cell| grants(with_cell("expires", cell)).remove(0).expires;
    for cell in ["2027/1/31", "31.01.2027", "1/31/2027", "31-Jan-2027", "January 31st, 2027"] {
        assert_eq!(expires(cell).as_deref(), Some("2027-01-31T00:00:00Z"), "{cell}");
    }
    for cell in ["2027-01-31 14:30", "1/31/2027 2:30 PM", "2027-01-31 15:30:00 +01:00"] {
        assert_eq!(expires(cell).as_deref(), Some("2027-01-31T14:30:00Z"), "{cell}");
    }
    assert_eq!(expires("02/02/2027").as_deref(), Some("2027-02-02T00:00:00Z"));
    assert_eq!(expires("30 Days").as_deref(), Some("30 days"));
    assert_eq!(expires("Never"), None);
}

#[test]
fn doubtful_dates_are_refused() {
    let readings = ["row 2", "\"01/02/2027\"", "2027-02-01 or 2027-01-02"];
    assert_refused(with_cell("expires", "01/02/2027"), &readings);
    assert_refused(with_cell("review", "3M"), &["row 2", "minutes or months"]);
    for cell in ["31/01/27", "46418", "2027-02-30", "Jan 2027", "2027-01-31 12:00 EST", "soon"] {
        assert_refused(with_cell("expires", cell), &["row 2", cell, "2027-01-31"]);
    }
}

fn with_list(column: &str, cell: &str) -> [String; 2] {
    let line = serde_json::json!({"name": "a", "owner": "ana", column: cell});
    [with_cell(column, &cell.replace('"', "\"\"")), format!("\n{line}")]
}

#[test]
fn lists_as_exports_write_them_are_read_as_meant() {
    for cell in [
        "{small,large}",
        r#"{"small","large"}"#,
        r#"["small", "large"]"#,
        "[\n  'small',\n  'large'\n]",
        "[small; large]",
        "('small', 'large',)",
        "ARRAY['small','large']",
        r#""small", "large""#,
    ] {
        for file in with_list("models", cell) {
            assert_eq!(grants(&file)[0].models, ["small", "large"], "{file}");
        }
    }
    for file in ["*", "{*}", r#"["*"]"#].into_iter().flat_map(|cell| with_list("models", cell)) {
        assert_eq!(grants(&file)[0].models, [""; 0], "{file}");
    }
    assert_eq!(grants(r#"{"name":"a/b","models":["*"]}"#)[0].models, [""; 0]);
    let [odd_names, _] = with_list("models", r#"org/m:8b@2|large[1m]|"My Model (8B)""#);
    assert_eq!(grants(odd_names)[0].models, ["org/m:8b@2", "large[1m]", "My Model (8B)"]);

    for cell in [
        "{team=web,env=prod}",
        r#"{"team": "web", "env": "prod"}"#,
        "{'team': 'web', 'env': 'prod'}",
        r#"["team=web", "env=prod"]"#,
        r#""team"=>"web", "env"=>"prod""#,
        r#"team="web"; env='prod'"#,
    ] {
        for file in with_list("labels", cell) {
            assert_eq!(grants(&file)[0].labels, grants(CLEAN)[0].labels, "{file}");
        }
    }
    let labels = grants(with_cell("labels", "lead=O'Brien (acting)|token=YQ==")).remove(0).labels;
    assert_eq!(Vec::from_iter(labels.values()), ["O'Brien (acting)", "YQ=="]);
}

#[test]
fn doubtful_lists_and_patterns_are_refused_by_row() {
    #[rustfmt::skip]
    let models = [
        "{small,large", "small,large]", "{{small},{large}}", "(small),(large)", "['small' 'large']",
        "small large", "small，large", r#"c("small","large")"#, "'small", "{}", "[]", "|", "gpt-*",
        "*|small", ".*", "%", "ALL", "all-proxy-models", "N/A", "NULL", "-",
    ];
    #[rustfmt::skip]
    let labels = [
        "{a=1,b=2", "a=1,b=2}", "a=[1,2]", "a={1}", r#"{"a": {"b": "c"}}"#, r#"{"a": null}"#,
        "a=1&b=2", "a==1", "{a: 1}", "a=*", "*", r#"{"a": "1", "a": "2"}"#,
    ];
    for (column, cells) in [("models", &models[..]), ("labels", &labels)] {
        for file in cells.iter().flat_map(|cell| with_list(column, cell)) {
            let outcome = import::parse(file.as_bytes());
            assert!(outcome.is_err_and(|it| it.message.starts_with("row 2: ")), "{file}");
        }
    }
    for field in [
        r#""models":["small,large"]"#,
        r#""models":["small","*"]"#,
        r#""labels":{"a":"1","a":"2"}"#,
        r#""labels":{"a":"1"," a":"2"}"#,
    ] {
        assert_refused(format!(r#"{{"name":"a/b",{field}}}"#), &["row 1: "]);
    }
}

#[test]
fn limits_apply_to_each_row_as_it_is_read() {
    let list = |count: u64, item: fn(u64) -> String| Vec::from_iter((0..count).map(item)).join("|");
    let models = list(limits::MODELS.max + 1, |n| format!("m{n}"));
    let labels = list(limits::LABELS.max + 1, |n| format!("k{n}=v"));
    let long = "é".repeat(limits::IMPORT_ROW_BYTES.count());
    for (column, cell, limit) in [
        ("models", &models, "limit models"),
        ("labels", &labels, "limit labels"),
        ("purpose", &long, "import_row_bytes"),
    ] {
        with_list(column, cell).iter().for_each(|file| assert_refused(file, &["row 2", limit]));
    }
    assert_refused(format!("name{}", ",".repeat(long.len())), &["row 1", "import_row_bytes"]);
    let trace = format!("seconds,prompt_tokens,output_tokens\n1,2,3,{long}");
    assert!(
        import::trace::parse(trace.as_bytes()).unwrap_err().message.contains("import_row_bytes")
    );

    // Empty lines belong to no row, so no number of them hides what follows.
    let gap = "\n".repeat(long.len());
    assert_eq!(grants(format!("name,owner\na,ana{gap}b,bo{gap}")).len(), 2);
}

#[test]
fn nothing_is_dropped_in_silence() {
    assert_refused("name,owner,budgte\na,ana,5", &["row 1", "\"budgte\"", "budget"]);
    assert_refused("name,owner,Owner\na,ana,bo", &["row 1", "\"Owner\"", "twice"]);
    assert_refused("name,owner,budget\na,ana,100,000", &["row 2", "column 4"]);
    assert_refused("name,owner,purpose\na,ana,\"open\nb,bo,x\n", &["row 2", "never closed"]);
    assert_refused("name,purpose,owner\na, \"x, y\"\n", &["row 2", "space before"]);
    assert_refused("a,ana\nname,owner\nz,zoe", &["row 1", "above the header"]);
    assert_refused("name,owner\na,ana\n\na,bo", &["row 4", "also in row 2"]);
    assert_refused("name,owner,budget\na,ana,5\nTotal,,5", &["row 3", "\"Total\"", "no owner"]);
    assert_refused(with_cell("labels", "a=1 b=2"), &["row 2", "KEY=VALUE"]);
    assert_refused(with_cell("labels", "a=1;a=2"), &["row 2", "twice"]);
    assert_refused(r#"{"name":"a","owner":"ana","budget":5,"budget":null}"#, &["row 1", "twice"]);
    assert_refused("{\"name\":\"a\",\"owner\":\"ana\"}\n\n{\"name\":", &["row 3", "JSON object"]);
}

#[test]
fn a_file_of_the_wrong_kind_is_named_as_such() {
    assert_refused("", &["no grants"]);
    assert_refused("name,owner\n", &["no grants"]);
    assert_refused("a,ana\n", &["no header"]);
    assert_refused("owner,budget\nana,5", &["row 1", "\"name\""]);
    assert_refused(b"name,owner\na,Zo\xeb\n", &["line 2", "UTF-8"]);
    assert_refused(r#"[{"name":"a"}]"#, &["row 1", "array"]);
}

#[test]
fn a_digest_is_adopted_and_a_key_in_its_place_is_not_repeated() {
    let adopted = grants(with_cell("Key SHA-256", &"AB".repeat(32))).remove(0);
    assert_eq!(adopted.key_sha256, Some("ab".repeat(32)));
    let refusal = import::parse(with_cell("key_sha256", "sk-secret").as_bytes()).unwrap_err();
    assert!(refusal.message.starts_with("row 2: key_sha256"), "{refusal}");
    assert!(!refusal.message.contains("secret"), "{refusal}");
}

#[test]
fn a_file_past_a_limit_is_refused_by_its_name() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(limits::IMPORT_BYTES.max + 1).unwrap();
    let refusal = import::read(file.path()).unwrap_err();
    assert_eq!(refusal.code, Code::LimitExceeded);
    assert!(refusal.message.contains("import_bytes"), "{refusal}");

    let names: String = (0..=limits::IMPORT_ROWS.max).map(|index| format!("a/{index}\n")).collect();
    assert_refused(format!("name\n{names}"), &["import_rows"]);
}
