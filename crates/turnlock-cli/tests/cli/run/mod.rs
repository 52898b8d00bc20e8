//! Tests of `turnlock run`.

mod counting;
mod errors;
mod nesting;
mod options;
mod passing;
mod scene;
mod terminal;
mod tree;

/// Makes each of the named functions, which take a `Scene`, a test on ZooKeeper and a local one.
macro_rules! on_zookeeper_and_local {
    ($($test:ident),* $(,)?) => {
        mod zookeeper {
            $(#[test] fn $test() { super::$test($crate::run::scene::Scene::zookeeper()) })*
        }
        mod local {
            $(#[test] fn $test() { super::$test($crate::run::scene::Scene::local()) })*
        }
    };
}
use on_zookeeper_and_local;
