//! Eight shells that each add 1 to a file 25 times lose nothing, on every backend.

use crate::support::Sandbox;

fn eight_shells_count_to_200(sandbox: &Sandbox) {
    let script = r#"echo 0 > count
        for shell in $(seq 8); do
            for round in $(seq 25); do
                turnlock run $NAME -c 'n=$(cat count); echo $((n + 1)) > count; echo $TURNLOCK_TOKEN >> tokens'
            done &
        done
        wait"#;
    sandbox.sh(script).quiet_success();
    assert_eq!(sandbox.read("count"), "200\n");
    let tokens: Vec<i64> = sandbox.read("tokens").lines().map(|token| token.parse().unwrap()).collect();
    assert!(tokens.len() == 200 && tokens.is_sorted_by(|earlier, later| earlier < later), "{tokens:?}");
    sandbox.sh("turnlock run $NAME turnlock run -n $NAME true").quiet_success();
}

macro_rules! on {
    ($($backend:ident: $sandbox:expr,)*) => {$(
        mod $backend {
            #[test]
            fn eight_shells_count_to_200() {
                super::eight_shells_count_to_200(&$sandbox);
            }
        }
    )*};
}

on! {
    local: super::Sandbox::local(),
    zookeeper: super::Sandbox::on(testbed::Kind::ZooKeeper),
    mysql: super::Sandbox::on(testbed::Kind::sql()),
    redis: super::Sandbox::on(testbed::Kind::cache()),
}
