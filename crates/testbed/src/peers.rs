//! Other projects' lock clients, as Debian installs them.

use std::path::PathBuf;

use crate::paths::{classpath, require};

/// The class path for a program that uses Curator's recipes.
pub fn curator_classpath() -> String {
    let jars = ["zookeeper", "curator-client", "curator-framework", "curator-recipes", "guava", "slf4j-nop"];
    classpath(&jars, "libcurator-recipes-java")
}

/// The Python that sees Debian's kazoo and redis-py, which the first one on `PATH` may not.
pub fn python() -> PathBuf {
    require("/usr/bin/python3", "python3")
}
