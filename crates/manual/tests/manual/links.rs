//! Links between the manual's pages, and from them into the code, lead somewhere.

use std::fs;

#[test]
fn every_relative_link_has_a_target() {
    let root = testbed::paths::workspace();
    let files =
        [root.join("."), root.join("docs")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let pages =
        files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|e| e == "md"));
    let mut links = Vec::new();
    for page in pages {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let target = rest.split([')', '#']).next().unwrap();
            links.extend((!target.contains("://")).then(|| page.parent().unwrap().join(target)));
        }
    }
    assert!(links.len() > 20, "the pages were not found");
    links.retain(|target| !target.exists());
    assert!(links.is_empty(), "these do not exist: {links:#?}");
}
