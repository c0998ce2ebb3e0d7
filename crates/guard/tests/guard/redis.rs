//! The Redis example, and through it the TCP plumbing.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::network::run;
use crate::redis_commands::{COMMON, OTHERS, command};
use crate::servers::{PATIENCE, Server, encode};
use crate::streams::*;
use crate::support::need_kernel;

struct Client(BufReader<TcpStream>);

impl Client {
    fn of(server: &Server) -> Client {
        Client(BufReader::new(open(server)))
    }

    fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    fn reply(&mut self) -> Vec<u8> {
        let mut reply = Vec::new();
        assert_ne!(self.0.read_until(b'\n', &mut reply).unwrap(), 0, "the connection was closed");
        match (reply[0], String::from_utf8_lossy(&reply[1..]).trim().parse::<u64>()) {
            (b'$', Ok(length)) => {
                _ = (&mut self.0).take(length + 2).read_to_end(&mut reply).unwrap()
            }
            (b'*', Ok(count)) => (0..count).for_each(|_| reply.extend(self.reply())),
            _ => {}
        }
        reply
    }

    fn ask(&mut self, words: &str) -> String {
        self.stream().write_all(&request(words)).unwrap();
        String::from_utf8(self.reply()).unwrap()
    }

    fn count(&mut self, name: &str) -> usize {
        let info = self.ask("INFO");
        info.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok())
            .unwrap()
    }
}

fn request(words: &str) -> Vec<u8> {
    encode(&Vec::from_iter(words.split(' ')))
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

#[test]
fn tcp_replies_are_those_of_redis_server() {
    need_kernel!();
    with_example("redis", |server| {
        let reference = Server::redis(LOOPBACK, 7000);
        let (mut ours, mut theirs) = (Client::of(server), Client::of(&reference));
        let (mut random, mut sent) = (Rng::with_seed(17), 0);
        for round in 0..scaled(1500) {
            let share_of_others = [0, 0, 5, 70][round % 4];
            let mut batch =
                Vec::from_iter((0..random.choice([1, 1, 3, 16, 60]).unwrap()).map(|_| {
                    let forms = if random.u32(..100) < share_of_others { OTHERS } else { COMMON };
                    encode(&command(forms, &mut random))
                }));
            if round % 25 == 7 {
                batch.insert(random.usize(..batch.len()), request("MULTI"));
                batch.push(request(if round % 100 == 7 { "DISCARD" } else { "EXEC" }));
            } else if round % 500 == 499 {
                batch.push(request("FLUSHALL"));
            }
            theirs.stream().write_all(&batch.concat()).unwrap();
            send_in_pieces(ours.stream(), &batch.concat(), &mut random);
            for request in &batch {
                let (found, expected) = (ours.reply(), theirs.reply());
                let [request, shown_found, shown_expected] =
                    [request, &found, &expected].map(|it| shown(it));
                assert!(
                    found == expected,
                    "round {round}: {request}\n{shown_found}\n{shown_expected}"
                );
            }
            sent += batch.len();
        }
        for side in ["commands_in_kernel", "commands_in_user_space"] {
            assert!(ours.count(side) > sent / 10, "{} of {sent}", ours.ask("INFO"));
        }
    });
}

#[test]
fn tcp_typed_and_malformed_requests_end_as_at_redis_server() {
    need_kernel!();
    with_example("redis", |server| {
        let reference = Server::redis(LOOPBACK, 7000);
        let many_words = String::from_utf8(request(&format!("DEL{}", " k".repeat(1000)))).unwrap();
        for text in [
            "set  k \"a\\x41\\n\\\"\"\r\nget k\n\r\necho 'it\\'s \\n'\r\necho a\"b c\"\r\necho \"\"\n",
            "*0\r\n*-1\r\nEXEC\r\nDISCARD\r\nMULTI\r\nMULTI\r\nPING a b\r\nEXEC\r\n",
            "SET k v EX 500\r\nTTL k\r\nSET k v\r\nTTL k\r\nKEYS [j-l]*\r\nSCAN 0 COUNT 99\r\n",
            &many_words,
            "echo \"open\r\n",
            "echo \"a\"b\r\n",
            "*x\r\n",
            "*2147483648\r\n",
            "*2\r\n$3\r\nGET\r\n:1\r\n",
            "*2\r\n$3\r\nGET\r\n$-1\r\n",
            "*2\r\n$3\r\nGET\r\n$01\r\nk\r\n",
            "*2\r\n$3\r\nGET\r\n$536870913\r\n",
        ] {
            let bytes =
                [&request("SET k 1")[..], text.as_bytes(), &request("GET k"), b"QUIT\r\n"].concat();
            let [found, expected] = [server, &reference].map(|server| {
                let mut stream = open(server);
                stream.write_all(&bytes).unwrap();
                rest(&stream).escape_ascii().to_string()
            });
            assert_eq!(found, expected, "{text}");
        }
    });
}

#[test]
fn tcp_kernel_answers_the_five_commands_alone() {
    need_kernel!();
    with_example("redis", |server| {
        let (mut client, mut random, long) =
            (Client::of(server), Rng::with_seed(1), "x".repeat(9000));
        assert_eq!(client.ask("GET k"), "$-1\r\n");
        let script = [
            ("SET k v PX 100000", "+OK\r\n"),
            ("ZADD z 2 b -1 a 2.5 c", ":3\r\n"),
            ("ZRANGE z 0 1 WITHSCORES", "*4\r\n$1\r\na\r\n$2\r\n-1\r\n$1\r\nb\r\n$1\r\n2\r\n"),
            ("GET k", "$1\r\nv\r\n"),
            ("GET z", "-WRONGTYPE Operation against a key holding the wrong kind of value\r\n"),
            ("DEL k z missing", ":2\r\n"),
        ];
        without_user_space(server, || {
            for _ in 0..20 {
                let requests = script.map(|(words, _)| request(words)).concat();
                send_in_pieces(client.stream(), &requests, &mut random);
                expect(client.stream(), script.map(|(_, reply)| reply).concat().as_bytes());
            }
            // Replies fall far short of the requests, and then far outgrow them.
            (0..100).for_each(|_| assert_eq!(client.ask(&format!("SET k {long}")), "+OK\r\n"));
            (0..100).for_each(|_| assert_eq!(client.ask("GET k"), bulk(&long)));
        });
    });
}

#[test]
fn tcp_clients_that_run_ahead_get_their_replies_in_order() {
    need_kernel!();
    with_example("redis", |server| {
        // Short replies go out directly, long ones through the relay, and PING's from user space.
        let client = |number: u64| {
            let (stream, mut random) = (open(server), Rng::with_seed(number));
            let steps = Vec::from_iter((0..scaled(300)).map(|step| {
                let value =
                    format!("{step:0width$}", width = random.choice([1, 300, 2000]).unwrap());
                let mut script = vec![(format!("SET {number} {value}"), "+OK\r\n".to_owned())];
                script.extend(vec![(format!("GET {number}"), bulk(&value)); random.usize(..4)]);
                script.push((format!("ZADD all {step} {number}:{step}"), ":1\r\n".to_owned()));
                if random.u32(..30) == 0 {
                    script.push(("PING".to_owned(), "+PONG\r\n".to_owned()));
                }
                script
            }));
            let steps = steps.concat();
            thread::scope(|scope| {
                scope.spawn(|| {
                    steps.iter().for_each(|(_, reply)| expect(&stream, reply.as_bytes()))
                });
                steps.iter().for_each(|(words, _)| (&stream).write_all(&request(words)).unwrap());
            });
        };
        thread::scope(|scope| (0..8).for_each(|number| _ = scope.spawn(move || client(number))));
        assert_eq!(
            Client::of(server).ask("ZCOUNT all -inf +inf"),
            format!(":{}\r\n", 8 * scaled(300))
        );
    });
}

#[test]
fn tcp_client_that_does_not_read_loses_nothing_and_holds_up_nobody() {
    need_kernel!();
    with_example("redis", |server| {
        let (mut slow, value, gets) = (Client::of(server), "v".repeat(8000), 2000);
        slow.ask(&format!("SET k {value}"));
        (0..gets).for_each(|_| slow.stream().write_all(&request("GET k")).unwrap());
        // Some of these share its relay.
        let others = Vec::from_iter((0..scaled(600)).map(|_| Client::of(server)));
        others.iter().for_each(|other| other.stream().write_all(&request("GET k")).unwrap());
        others.iter().for_each(|other| expect(other.stream(), bulk(&value).as_bytes()));
        assert!(finish(slow.stream(), b"") == bulk(&value).repeat(gets).as_bytes());
    });
}

#[test]
fn tcp_client_that_shuts_down_writing_gets_its_last_reply() {
    need_kernel!();
    with_example("redis", |server| {
        let value = "v".repeat(500);
        Client::of(server).ask(&format!("SET k {value}"));
        let endings = [("GET none", "$-1\r\n"), ("GET k", &bulk(&value)), ("PING", "+PONG\r\n")];
        for round in 0..scaled(600) {
            let (mut client, (words, reply)) = (Client::of(server), endings[round % 3]);
            // Without this, the end often comes before the connection is accepted.
            if round % 2 == 0 {
                client.ask("GET none");
            }
            let unfinished = &request("SET k lost")[..round % 5 * 6];
            assert_eq!(
                finish(client.stream(), &[&request(words), unfinished].concat()),
                reply.as_bytes()
            );
        }
    });
}

#[test]
fn tcp_keys_expire_for_both_sides() {
    need_kernel!();
    with_example("redis", |server| {
        let (mut client, start) = (Client::of(server), Instant::now());
        for words in [
            "SET read v PX 1",
            "SET unread v PX 1",
            "ZADD z 1 a",
            "PEXPIRE z 1",
            "SET kept v EX 999",
        ] {
            client.ask(words);
        }
        thread::sleep(Duration::from_millis(5));
        assert_eq!([client.ask("GET read"), client.ask("DEL z")], ["$-1\r\n", ":0\r\n"]);
        while client.ask("DBSIZE") != ":1\r\n" {
            assert!(start.elapsed() < PATIENCE, "the unread key stays");
            thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(client.ask("GET kept"), bulk("v"));
    });
}

#[test]
fn tcp_full_heap_refuses_whole_commands_and_recovers() {
    need_kernel!();
    with_example("redis", |server| {
        let (mut client, mut keys) = (Client::of(server), 0);
        client.ask("ZADD z 1 a");
        client.ask("SET k v");
        for size in [4 << 20, 200_000, 9000, 400, 1] {
            let value = "v".repeat(size);
            while client.ask(&format!("SET {keys} {value}")) == "+OK\r\n" {
                keys += 1;
            }
        }
        let long = "x".repeat(5000);
        for words in [
            format!("SET k {long}"),
            format!("ZADD z 2 a 3 b 4 {long}"),
            format!("MSET k w j {long}"),
        ] {
            assert!(client.ask(&words).starts_with("-OOM"));
        }
        assert_eq!(client.ask("GET k"), bulk("v"));
        assert_eq!(client.ask("ZRANGE z 0 -1 WITHSCORES"), "*2\r\n$1\r\na\r\n$1\r\n1\r\n");
        assert_eq!(client.ask("FLUSHALL"), "+OK\r\n");
        without_user_space(server, || assert_eq!(client.ask(&format!("SET k {long}")), "+OK\r\n"));
    });
}

#[test]
fn tcp_real_clients_use_the_server() {
    need_kernel!();
    with_example("redis", |server| {
        let (port, requests) = (server.port, scaled(4000));
        let cli = |words| run(&format!("timeout 60 redis-cli -p {port} {words}"));
        assert_eq!([cli("set colour red"), cli("get colour")], ["OK\n", "red\n"]);
        assert_eq!(
            [cli("zadd z 2 b 0.5 a"), cli("zrange z 0 -1 withscores")],
            ["2\n", "a\n0.5\nb\n2\n"]
        );
        assert_eq!([cli("del z"), cli("--scan")], ["1\n", "colour\n"]);
        for pipeline in [1, 16] {
            let flags = format!("-p {port} -n {requests} -P {pipeline} -r 1000 -d 32 --csv");
            let report =
                run(&format!("timeout 100 redis-benchmark {flags} -t set,get,zadd,ping,incr"));
            assert_eq!(report.lines().count(), 7, "{report}");
        }
        assert!(Client::of(server).count("commands_in_kernel") > 5 * requests);
    });
}
