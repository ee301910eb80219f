//! What can be done with a store.

use rankwire_proto::store::{Command, Reply};

use super::Store;
use super::exchange::NOTHING;
use crate::{Request, Result};

/// Gives each call its two forms: one that waits, and one that returns a [`Request`].
macro_rules! calls {
    ($(
        $(#[doc = $doc:literal])+
        fn $wait:ident, $start:ident($store:ident $(, $name:ident: $kind:ty)*) -> $result:ty $body:block
    )+) => {
        impl Store {$(
            $(#[doc = $doc])+
            pub fn $wait(&self $(, $name: $kind)*) -> Result<$result> {
                self.$start($($name),*)?.wait()
            }

            #[doc = concat!("Starts [`", stringify!($wait), "`](Self::", stringify!($wait), ").")]
            pub fn $start(&self $(, $name: $kind)*) -> Result<Request<$result>> {
                let $store = self;
                $body
            }
        )+}
    };
}

calls! {
    /// Sets a key.
    fn set, iset(store, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> () {
        store.write(Command::Set, &[(key, value)])
    }

    /// Sets several keys, with no other call in between.
    fn multi_set, imulti_set(store, entries: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> () {
        store.write(Command::Set, entries)
    }

    /// Adds bytes to the end of a value, or sets a key that is missing.
    fn append, iappend(store, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> () {
        store.write(Command::Append, &[(key, value)])
    }

    /// Waits for a key, and gives its value.
    fn get, iget(store, key: impl AsRef<[u8]>) -> Vec<u8> {
        store.start(Command::Get, 0, &[key], first)
    }

    /// Waits for several keys, and gives their values.
    fn multi_get, imulti_get(store, keys: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
        store.start(Command::Get, 0, keys, Reply::into_values).map(flatten)
    }

    /// Adds to a counter, which is decimal text and starts at 0, and gives the sum.
    fn add, iadd(store, key: impl AsRef<[u8]>, amount: i64) -> i64 {
        store.start(Command::Add, amount, &[key], |reply| reply.number)
    }

    /// Sets a key to `desired` if its value is `expected`, and gives the value that it then has.
    /// A missing key is set only if `expected` is empty, and otherwise gives `expected`.
    fn compare_set, icompare_set(
        store, key: impl AsRef<[u8]>, expected: impl AsRef<[u8]>, desired: impl AsRef<[u8]>
    ) -> Vec<u8> {
        let fields = [key.as_ref(), expected.as_ref(), desired.as_ref()];
        store.start(Command::CompareSet, 0, &fields, first)
    }

    /// Whether each key has a value, or an item in its queue.
    fn check, icheck(store, keys: &[impl AsRef<[u8]>]) -> bool {
        store.start(Command::Check, 0, keys, |reply| reply.number != 0)
    }

    /// Waits until each key has had a value, or an item in its queue.
    fn wait, iwait(store, keys: &[impl AsRef<[u8]>]) -> () {
        store.start(Command::Wait, 0, keys, |_| ())
    }

    /// Deletes a key's value, and says whether it had one.
    fn delete_key, idelete_key(store, key: impl AsRef<[u8]>) -> bool {
        store.start(Command::Delete, 0, &[key], |reply| reply.number != 0)
    }

    /// How many keys have a value.
    fn num_keys, inum_keys(store) -> u64 {
        store.start(Command::Count, 0, NOTHING, |reply| reply.number as u64)
    }

    /// The keys that have a value, in no order.
    fn keys, ikeys(store) -> Vec<Vec<u8>> {
        store.start(Command::Keys, 0, NOTHING, Reply::into_values).map(flatten)
    }

    /// Adds an item to the back of a key's queue.
    fn queue_push, iqueue_push(store, key: impl AsRef<[u8]>, item: impl AsRef<[u8]>) -> () {
        store.write(Command::Push, &[(key, item)])
    }

    /// Waits for an item at the front of a key's queue, and takes it.
    fn queue_pop, iqueue_pop(store, key: impl AsRef<[u8]>) -> Vec<u8> {
        store.start(Command::Pop, 0, &[key], first)
    }

    /// Takes the item at the front of a key's queue, if there is one.
    fn queue_try_pop, iqueue_try_pop(store, key: impl AsRef<[u8]>) -> Option<Vec<u8>> {
        store.start(Command::TryPop, 0, &[key], Reply::into_value)
    }

    /// How many items a key's queue has.
    fn queue_len, iqueue_len(store, key: impl AsRef<[u8]>) -> u64 {
        store.start(Command::QueueLen, 0, &[key], |reply| reply.number as u64)
    }

    /// Adds 1 to a counter, and waits until it has reached `count`.
    fn barrier, ibarrier(store, key: impl AsRef<[u8]>, count: i64) -> () {
        store.start(Command::Barrier, count, &[key], |_| ())
    }
}

fn first(reply: Reply) -> Vec<u8> {
    reply.into_value().unwrap_or_default()
}

fn flatten<T: 'static>(request: Request<Result<T>>) -> Request<T> {
    request.map(|result| result)
}
