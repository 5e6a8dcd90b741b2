// Package dispatch decides when each call goes to a store, and with which others. It is
// the engine of package storekit, and a Guard reaches every store through it.
//
// A store with too much to do answers late, and then callers give up on work that it still
// does. So the waiting happens here, where a call can be overtaken, or refused while that
// costs nothing. The rules are:
//
//  1. Work that has begun comes first. [Begun] calls go out in the order in which they are
//     due, before any [New] one, but see 7. Some batches are reserved for them, and they are never refused.
//  2. The server's own queue stays short, since nothing can overtake there. A window limits
//     the calls in flight, and shrinks when answers slow down.
//  3. A New call that cannot be served in time is refused: at the door if that can be
//     foreseen, and otherwise when its turn comes. [Reply.SentAt] shows that it left nothing behind.
//  4. A batch outlives its callers. To cancel a request breaks its connection, and would
//     leave its outcome unknown.
//  5. No call waits for a batch to fill. A lone call goes straight out, and those that arrive
//     while the store is busy make up the next batch.
//  6. Large answers travel apart, so that they hold up no small ones.
//  7. The link's own queue stays short too. Begun calls of 1 KiB or more are bulk writes. They go after the
//     small ones, in batches of their own, and only as many bytes at once as the link carries promptly.
//  8. A bulk write does not time out while it waits in a line that moves. See [Reply.Postponed].
//
// Calls that are concurrent may be applied in any order, also on one key.
//
// Each server has a lane with a lock of its own. No lock is held while a store is called, and
// the Queue's lock is never taken under a lane's.
package dispatch
