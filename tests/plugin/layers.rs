//! The library's modules import one way.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// Each may import only those before it. `docs/architecture.md` says what they do.
const LAYERS: &str = "codec settings sys events transport plugin memory budget path devices tuner \
                      protocol session progress metrics net gin abi simulation";

/// Imports that still point the wrong way. None may be added.
const EXCEPTIONS: [(&str, &str); 3] = [
    ("memory", "protocol"),
    ("metrics", "net"),
    ("transport", "memory"),
];

/// The words after `crate::` in a file or a directory, outside comments and unit tests.
fn imports(path: &Path, found: &mut BTreeSet<String>) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|entry| imports(&entry.unwrap().path(), found));
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|it| !it.trim().starts_with("//"));
    for rest in lines.flat_map(|line| line.split("crate::").skip(1)) {
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split(", ").collect(),
            None => vec![rest],
        };
        let word = |path: &str| path.chars().take_while(char::is_ascii_lowercase).collect();
        found.extend(paths.into_iter().map(word));
    }
}

#[test]
fn modules_import_one_way() {
    let layers: Vec<_> = LAYERS.split_whitespace().collect();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src");
    let mut upward = BTreeSet::new();
    for path in fs::read_dir(source).unwrap().map(|it| it.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let Some(layer) = layers.iter().position(|layer| *layer == name) else {
            assert!(["lib", "error"].contains(&name), "{name} has no layer");
            continue;
        };
        let mut found = BTreeSet::new();
        imports(&path, &mut found);
        let above = layers[layer + 1..].iter().filter(|it| found.contains(**it));
        upward.extend(above.map(|above| (layers[layer], *above)));
    }
    upward.retain(|import| !EXCEPTIONS.contains(import));
    assert!(upward.is_empty(), "these point upward: {upward:?}");
}
