//! What every route has to satisfy, whatever the settings, the peer and the buffers.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::sample::select;
use streamwire_proto::ring::INLINE_LIMIT;
use streamwire_proto::route::{Local, Memory, Path, Policy, Reach, Reason, Target};
use streamwire_proto::slot::UP;
use streamwire_proto::step::{delivered, is_landed};

use crate::seeded;

const REASONS: [Reason; 19] = [
    Reason::Eager,
    Reason::Strict,
    Reason::OtherHost,
    Reason::NoSingleCopy,
    Reason::NoPeerAccess,
    Reason::NoSm,
    Reason::NotExportable,
    Reason::MappingLimit,
    Reason::MixedMemory,
    Reason::ToSelf,
    Reason::AddressReused,
    Reason::Unprepared,
    Reason::NewPair,
    Reason::NoPolling,
    Reason::Channel,
    Reason::Separated,
    Reason::ForcedUcx,
    Reason::Layout,
    Reason::Threshold,
];

/// Few, so that lengths and limits are often equal, or one apart.
fn length() -> impl Strategy<Value = u64> {
    select(&[0, 1, 2, 1023, 1024, 1025, 8191, 8192, 8193, 1 << 32, (1 << 32) + 1][..])
}

fn policy() -> impl Strategy<Value = Policy> {
    let limit = || prop_oneof![2 => Just(0), 8 => length(), 1 => Just(u64::MAX)];
    (limit(), prop::bool::weighted(0.2), limit(), [limit(), limit(), limit()]).prop_map(
        |(eager_limit, strict, inline_limit, direct_from)| Policy {
            eager_limit,
            strict,
            inline_limit,
            direct_from,
        },
    )
}

fn unless(reason: Reason) -> impl Strategy<Value = Result<(), Reason>> {
    prop_oneof![3 => Just(Ok(())), 1 => Just(Err(reason))]
}

fn reach() -> impl Strategy<Value = Reach> {
    let local = (unless(Reason::NoSingleCopy), unless(Reason::NoPeerAccess), unless(Reason::NoSm)).prop_map(
        |(pageable, device_read, device_write)| Reach { shared: Ok(()), pageable, device_read, device_write },
    );
    prop_oneof![7 => local, 1 => Just(Reach::none(Reason::OtherHost))]
}

fn local() -> impl Strategy<Value = Local> {
    let memory = select(&[Memory::Pageable, Memory::Shared, Memory::Device][..]);
    (memory, length(), unless(Reason::NotExportable)).prop_map(|(memory, len, lendable)| Local {
        memory,
        len,
        lendable,
    })
}

#[test]
fn every_path_survives_its_code_and_has_its_own_words() {
    let paths = [Path::Null, Path::Inline, Path::Direct, Path::Replayed];
    let paths: Vec<_> = paths.into_iter().chain(REASONS.map(Path::Staged)).collect();
    for &path in &paths {
        assert_eq!(Path::from_code(path.code()), path);
    }
    assert_eq!(paths.iter().map(Path::to_string).collect::<HashSet<_>>().len(), paths.len());
    for code in (0..=u8::MAX).filter(|&code| paths.iter().all(|path| path.code() != code)) {
        assert_eq!(Path::from_code(code), Path::Null, "code {code}");
    }
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    fn an_offer_is_direct_exactly_when_nothing_forbids_it(
        policy in policy(), reach in reach(), send in local(), posted: bool,
    ) {
        let readable = |memory| reach.shared.is_ok() && match memory {
            Memory::Pageable => reach.pageable.is_ok(),
            Memory::Shared => true,
            Memory::Device => reach.device_read.is_ok() && !posted,
        };
        let offer = policy.offer(reach, send, posted);
        let long = !policy.strict && send.len > policy.eager_limit;
        prop_assert_eq!(policy.may_lend(send.len), long);
        prop_assert_eq!(offer.path == Path::Direct, long && send.lendable.is_ok() && readable(send.memory));
        prop_assert!(readable(offer.memory) || (reach.shared.is_err() && offer.memory == Memory::Shared));
        match offer.path {
            Path::Direct => prop_assert_eq!(offer.memory, send.memory),
            Path::Staged(_) if policy.strict => prop_assert_eq!(offer.memory, Memory::Shared),
            Path::Staged(_) => prop_assert_ne!(offer.memory, Memory::Pageable),
            path => prop_assert!(false, "{path:?}"),
        }
    }

    #[test]
    fn a_threshold_only_ever_turns_a_direct_message_into_a_staged_one(
        policy in policy(), reach in reach(), send in local(), posted: bool, same_process: bool,
    ) {
        let plain = policy.offer(reach, send, posted).path;
        let [host, alloc, device] = policy.direct_from;
        let threshold = match send.memory {
            Memory::Pageable if !same_process => host,
            Memory::Device => device,
            _ => alloc,
        };
        let is_turned = plain == Path::Direct && send.len < threshold;
        let expected = if is_turned { Path::Staged(Reason::Threshold) } else { plain };
        prop_assert_eq!(policy.offer(reach, policy.preferred(send, same_process), posted).path, expected);
    }

    #[test]
    fn a_message_that_fits_its_receive_fits_its_target(
        policy in policy(), reach in reach(), send in local(), recv in local(),
    ) {
        let recv = Local { memory: Memory::Device, len: recv.len.max(send.len), ..recv };
        let landings = policy.landings(reach, recv);
        let (target, path) = policy.target(send, landings);
        let window = match target {
            Target::Buffer => (landings.path == Path::Direct).then_some(recv.len),
            Target::DeviceLanding => landings.device,
            Target::HostLanding => Some(landings.host),
        };
        prop_assert!(window.is_some_and(|len| (send.len..=recv.len).contains(&len)), "{landings:?}, {target:?}");

        let writable = reach.shared.and(reach.device_write).is_ok();
        prop_assert!(writable || target == Target::HostLanding);
        // Only a send to the buffer waits for its receiver.
        let may_wait = !policy.strict && send.len > policy.eager_limit;
        prop_assert_eq!(target == Target::Buffer, may_wait && writable && recv.lendable.is_ok());
        prop_assert_eq!(path == Path::Direct, target == Target::Buffer && send.memory != Memory::Pageable);

        // The receiver's CPU brings inline and transmitted messages, and reaches only the host landing.
        let inline = policy.inlines(reach, send.len);
        prop_assert!(!inline || send.len <= policy.eager_limit.min(policy.inline_limit).min(INLINE_LIMIT as u64));
        prop_assert!(!(inline || reach.shared.is_err()) || send.len <= landings.host);
    }

    #[test]
    fn done_is_up_and_tells_a_landing_from_the_buffer(len in prop_oneof![length(), 0..1u64 << 56]) {
        for target in [Target::Buffer, Target::DeviceLanding, Target::HostLanding] {
            let done = delivered(target, len);
            prop_assert!((UP..1 << 63).contains(&done));
            prop_assert_eq!(is_landed(done), target != Target::Buffer);
        }
    }
}
