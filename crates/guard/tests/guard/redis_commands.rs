//! Seeded commands for the Redis example, whose replies do not depend on the time.

use fastrand::Rng;

/// Forms that the kernel answers. A lower-case word stands for what [`fill`] makes of it.
pub const COMMON: &[&str] = &[
    "GET string",
    "GET key",
    "SET string value",
    "SET string value EX 100000",
    "DEL key",
    "DEL string missing string",
    "ZADD set plain member",
    "ZADD set plain member plain member plain member",
    "ZADD set plain member plain member plain member plain member plain member plain member",
    "ZRANGE set index index",
    "ZRANGE set 0 -1",
    "ZRANGE string 0 -1",
];

pub const OTHERS: &[&str] = &[
    "SET key value",
    "SET key large",
    "SET key value flag",
    "SET key value flag flag",
    "SET key value PX time",
    "SET key value flag EX time",
    "SET key index",
    "SETEX key time value",
    "SETNX key value",
    "GETSET key value",
    "MSET key value key value",
    "MGET key key key",
    "APPEND key value",
    "STRLEN key",
    "INCR key",
    "DECRBY key index",
    "EXISTS key key",
    "TYPE key",
    "EXPIRE key time",
    "PERSIST key",
    "DBSIZE",
    "ZADD key score member",
    "ZADD set score member score member",
    "ZADD set plain large",
    "ZADD set flag score member",
    "ZADD set flag flag plain member plain member",
    "ZINCRBY set score member",
    "ZREM set member member",
    "ZCARD key",
    "ZSCORE key member",
    "ZRANK set member",
    "ZREVRANK set member",
    "ZCOUNT key bound bound",
    "ZRANGE key index index WITHSCORES",
    "ZRANGE set 0 -1 WITHSCORES",
    "ZRANGE set index index flag",
    "ZRANGE set bound bound BYSCORE flag",
    "ZRANGE set bound bound BYSCORE REV LIMIT index index",
    "ZRANGE set index index LIMIT index index",
    "ZADD names 0 member",
    "ZRANGE names edge edge BYLEX flag",
    "ZREVRANGE key index index",
    "ZRANGEBYSCORE set bound bound WITHSCORES LIMIT index index",
    "ZREVRANGEBYSCORE set bound bound",
    "PING",
    "ECHO value",
    "SELECT 0",
    "NOTHING value member",
    "GET",
    "GET key key",
    "SET key",
    "DEL",
    "ZADD set plain",
    "ZADD set plain member plain",
    "ZRANGE set index",
    "MSET key value key",
];

fn fill(word: &str, random: &mut Rng) -> Vec<u8> {
    let digits = |random: &mut Rng, most: usize| {
        String::from_iter((0..random.usize(1..=most)).map(|_| random.digit(10)))
    };
    let one_of = |random: &mut Rng, words: &str| {
        random.choice(Vec::from_iter(words.split(' '))).unwrap().to_owned()
    };
    let (chance, small) = (random.u32(..100), random.i32(-12..12));
    let text = match word {
        "key" => return fill(if chance < 60 { "string" } else { "set" }, random),
        "string" => format!("{}{}", "k\0\r\n".repeat(random.usize(..4)), random.u32(..8)),
        "set" => format!("z{}", random.u32(..6)),
        "member" => format!("{}{}", "mém".repeat(random.usize(..5)), random.u32(..40)),
        "value" | "large" => {
            let longest =
                if word == "large" { 70_000 } else { [3, 40, 40, 900][chance as usize % 4] };
            return Vec::from_iter((0..random.usize(..longest)).map(|_| random.u8(..)));
        }
        "plain" if chance < 50 => small.to_string(),
        "plain" if chance < 60 => digits(random, 18),
        "plain" => format!("{small}{}.{}", digits(random, 3), digits(random, 12)),
        "score" if chance < 70 => return fill("plain", random),
        "score" => {
            one_of(random, "inf -inf +3 1e3 .5 5. 1e999 nan 0x10 1..2 - x  9007199254740993")
        }
        "bound" if chance < 80 => format!("{}{small}", if chance < 30 { "(" } else { "" }),
        "bound" => one_of(random, "-inf +inf ( x 1.5"),
        "edge" => one_of(random, "- + [2 (2 [mém (mémmém3 [ x"),
        "index" if chance < 97 => small.to_string(),
        "index" => {
            one_of(random, "9223372036854775807 -9223372036854775808 9999999999999999999 01 -0 x")
        }
        "time" => one_of(random, "100000000 100000000 0 -1 x 9223372036854775807"),
        "flag" => one_of(random, "NX XX GET KEEPTTL GT LT CH INCR REV withscores"),
        _ if chance < 20 => word.to_lowercase(),
        _ => word.to_owned(),
    };
    text.into_bytes()
}

pub fn command(forms: &[&str], random: &mut Rng) -> Vec<Vec<u8>> {
    random.choice(forms).unwrap().split(' ').map(|word| fill(word, random)).collect()
}
