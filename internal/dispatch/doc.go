// Package dispatch is the queue in front of a store. It decides when each call is sent, and which
// calls share a round trip. A Guard reaches every store through it, and package storekit is built on it.
//
// An overloaded store answers late, and then it works on calls whose callers have given up. Worse, a
// lease's renewal waits behind new claims, and running work loses its lease. So calls wait in this
// process instead, where an urgent call can overtake others, and a new one can be refused at no cost.
//
// # The path of a call
//
//	Queue.Do → shard → admission → one of four queues → batch → Config.Send → Reply
//
// A [Queue] has a shard for each server of the store (queue.go, shard.go). The shard puts a call into
// one of its four queues, by the call's [Priority] and size. A [New] call asks for more work, as a claim
// does. A [Begun] call keeps or ends work that is running, as a renewal or a result does.
//
//	Queue          Holds                                   Order         Limited by
//	begunCalls     Begun calls under 1 KiB                 due first     calls in flight (window.go)
//	newCalls       most New calls                          arrival       calls in flight (window.go)
//	large.waiting  New calls that expect 32 KiB or more    arrival       bytes to receive (large.go)
//	bulk.waiting   Begun calls of 1 KiB or more            age and size  bytes to send (bulk.go)
//
// The calls in the first two are "small calls", and share batches. Only the queues of New calls have
// admission control (admission.go). A patch counts with the bytes that it sends, and with its whole value if that is large and the server writes it again.
//
// There is no scheduling goroutine. When a call arrives, a batch returns or the shard's timer fires,
// the goroutine that notices asks for the next batch (schedule.go), and a goroutine sends it (batch.go).
// The store gets each key only once in a batch (duplicates.go). The time that a batch took then adjusts the limits.
//
// An idle Queue has no goroutine, and a shard has one timer, which fails its calls and ends its batches' contexts (context.go).
//
// # Terms
//
//   - A batch is "in flight" from when it is formed until Config.Send returns.
//   - A batch has "stalled" when it has gone unanswered for so long that its connection may be dead. It
//     is still in flight, but other batches no longer wait for it.
//   - An answer is "prompt" if it took at most queueingAllowed, 75 ms, longer than on an idle server.
//   - A call's "cutoff" is when it fails for lack of an answer. That is its [Terms.Deadline] or, once it
//     is sent, the end of its [Terms.TryTimeout] if that comes first.
//
// # Invariants
//
//  1. Work that has begun comes first. Small Begun calls are sent in the order in which they are due,
//     before any New call. Some batches are reserved for Begun calls, and no Begun call is ever refused.
//  2. The server's own queue stays short, since no call can overtake another there. A window limits
//     the calls in flight, and shrinks when answers slow down.
//  3. A New call that cannot be answered in time is refused: on arrival if that can be foreseen, and
//     otherwise when its turn comes. Its [Reply.SentAt] is zero, so the caller knows that it wrote nothing.
//  4. A batch outlives its callers. To cancel a request would break its connection, and leave its
//     outcome unknown.
//  5. No call waits for a batch to fill. A lone call is sent at once, and the calls that arrive
//     while the store is busy make up the next batch.
//  6. Calls with large answers have batches of their own, so that they delay no small call.
//  7. The network's queue stays short too. Bulk writes go after small calls, in batches of their own,
//     and only as many bytes are in flight as the link carries promptly. The values that the server
//     writes again for patches have a second such limit.
//  8. A bulk write does not time out in its queue while the store answers other bulk writes. See [Reply.Postponed].
//
// Concurrent calls may be applied in any order, even if they have the same key.
//
// # Limits
//
// Each store sets the size and the number of its batches:
//
//	Store       A batch is     Most calls in it  Most batches in flight
//	Redis       a pipeline     256               10 for each primary
//	etcd        a transaction  126               20
//	PostgreSQL  a transaction  256               10, or what the pool allows
//	MySQL       a transaction  128               10, or what the pool allows
//	ZooKeeper   one call       1                 1,024
//
// A store that is not built on package storekit has the same limits as ZooKeeper.
//
// A New call has a time limit, which is the Guard's timeout or its context's deadline. It is refused on arrival if the queue
// ahead would take over a third of that time, or if 65,536 calls are waiting. It is refused later once it has waited for two
// thirds of that time. Package lease also refuses claims while 2,048 late results and releases are waiting.
//
// # Locks
//
// Each shard has a lock of its own. No lock is held while the store is called, and the Queue's lock is
// never taken while a shard's is held.
package dispatch
