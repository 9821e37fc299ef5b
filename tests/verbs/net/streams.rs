//! A connection as `AsyncRead` and `AsyncWrite`.

use std::io::ErrorKind;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, copy, split};

use super::*;

#[test]
fn bytes_written_in_any_pieces_come_back_through_an_echo_and_then_end() {
    run(async {
        let ((a, b), data) = (connected().await, pattern(20 << 20, 1));
        let echo = tokio::spawn(async move {
            let (mut reader, mut writer) = split(b.into_stream());
            copy(&mut reader, &mut writer).await?;
            writer.shutdown().await
        });
        let ((mut reader, mut writer), mut back) = (split(a.into_stream()), Vec::new());
        let writing = async {
            let (mut rest, mut random) = (&data[..], fastrand::Rng::with_seed(1));
            while !rest.is_empty() {
                let len = rest.len().min(1 << random.u32(..23));
                writer.write_all(rest.split_off(..len).unwrap()).await?;
            }
            writer.shutdown().await
        };
        tokio::try_join!(writing, reader.read_to_end(&mut back)).unwrap();
        assert!(back == data);
        echo.await.unwrap().unwrap();
    });
}

#[test]
fn neither_an_empty_message_nor_a_lost_peer_passes_for_the_end_of_a_stream() {
    run(async {
        let (a, b) = connected_with(&options().profile(impatient())).await;
        for message in ["one ", "", "line\n"] {
            b.send(message).await.unwrap();
        }
        let mut lines = a.into_stream().lines();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "one line");
        b.pd().context().shut_down();
        assert_eq!(lines.next_line().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}
