// Package mq decides what to do with a delivered message, so that none is lost and duplicates do not take effect.
//
// With a [dedup.Guard] the effect is at least once: it repeats if the process dies between the effect and
// its record, or the store fails to keep that record. With an inbox, writes in the inbox's transaction
// happen exactly once, while the marks are kept.
//
// The subpackages connect it to NATS JetStream, RabbitMQ, Kafka and Redis Streams, and dedupwatermill to the brokers of Watermill.
// Each of the others has one call that consumes a queue:
//
//	err := dedupnats.Consume(ctx, guard, jsConsumer, onMsg, dedupnats.Config{
//		Name:       "billing",
//		DeadLetter: dedupnats.DeadLetterTo(js, "dead.orders"),
//	})
//
// Each message needs an id from its producer. The handler's result decides what becomes of the message:
//
//   - After nil, the message is acknowledged, and so is each copy of it.
//   - After an error or a panic, it runs again after a pause, which [RetryAfter] can lengthen.
//   - After Config.MaxAttempts failures, or a [Permanent] one, it goes to Config.DeadLetter.
//     Set one, or such a message is tried for as long as the consumer runs.
//
// A message waits, and uses up no attempt, while a copy of it runs elsewhere or the store is down.
//
// An adapter's ConsumeBatch takes a handler of many messages. A batch that fails is split until the failing
// message stands alone, and with a Guard the others' effects can repeat. To avoid that, return [Partial].
//
// For another broker, use [New] and [Consumer.Open], and prove the result with package mqtest.
package mq

// The rest of this file is for those who change the package.
//
// Read the files in the order of a message's life:
//
//	message.go    a delivery becomes a message, with a key
//	stream.go     a Stream takes it in
//	schedule.go   it waits there, and is put into a batch
//	work.go       a worker takes the batch, and afterwards moves each message to its next state
//	try.go        the Deduper claims the keys, and the handler runs
//	outcome.go    the answer becomes an outcome for each message
//	retry.go      a message that is to blame gets another attempt, or becomes a dead letter
//	settle.go     the broker hears the verdict
//	commit.go     or, if it is a log, how far all messages are finished
//
// The rare cases are in hang.go, suspect.go and shutdown.go. Consumer.Process is the same life for one
// message, with no schedule, in one loop.
//
// # Words
//
// A try is one call of the Deduper for a batch. A single message is a batch of one. A run is one call of
// the handler, inside a try. A slot is the right to have a try under way; there are Concurrency of them.
//
// An attempt is what MaxAttempts counts. A message may be in many tries and runs during one attempt.
//
// A retry is in place if the message stays in this process, and is not delivered again by the broker.
//
// A group is the messages that must keep their order: those with one value of OrderBy, or else all those of
// a stream whose Broker is Ordered or has Commit. A message's followers are those behind it in its group.
//
// A class is what messages must have in common to share a batch. It includes a limit on the batch's size.
//
// # States
//
//	           Add
//	            │
//	            ▼
//	┌───────► waiting ──── shutdown ──────────────────────────────────────► Redeliver
//	│           │
//	│           │ it is first in its group, or follows in the same batch
//	│           ▼
//	├──────── in a try ─── done, now or before ───────────────────────────► Ack
//	│ at once:  │ │ └───── the handler hangs on a first delivery ─────────► Redeliver
//	│ split,    │ │
//	│ deferred, │ └─────────────┐
//	│ rolled    │ on hold, or   │ named, or alone:
//	│ back, or  │ a split with  │ an attempt is used up
//	│ free run  ▼ a delay       ▼
//	├──────── paused          failed ─── the broker can retry it ─────────► Redeliver
//	│                           │ └───── out of attempts ──► DeadLetter ──► DeadLettered
//	└─── in place, after ───────┘
//	     a backoff
//
// A message that Skip picks goes from Add straight to Ack. One with no id fails its try, permanently, with no run.
//
// # Invariants
//
//  1. Each message that is added gets one verdict. It is Ack only if the Deduper has said that the key
//     is done, Skip has picked the message, or a Guard's handler acknowledged it and then hung. It is
//     DeadLettered only after DeadLetter has returned nil. Any other message stays with the broker.
//  2. Only a message that is to blame uses up an attempt: one that the handler has named, or was given
//     alone. Permanent and dedup.Final apply only to such a message.
//  3. An outage uses up no attempt. A message whose key cannot be claimed is put on hold, for as long as
//     that takes. One run of each attempt is free if it lost its lease or its inbox's connection, could
//     not store a step, or met a closing Guard. A second such run counts, since the handler may be the cause.
//  4. Each split lowers the limit of the messages that it concerns, so a search ends with a batch of one.
//     A message that has used up an attempt never again shares a batch with one that has not.
//  5. A message stays in its group until it has its verdict. Its followers run only in the same batch
//     or afterwards, and are not recorded if it is named as failed. So it is retried in place.
//  6. Nothing is recorded for a dead letter, so a redrive runs.
//  7. A shutdown cancels claims, and never a handler. After it, only a last delivery may begin.
//  8. A message has one owner at a time. While it waits, that is whoever holds Stream.mu, which also guards
//     its position at all times. Otherwise it is the goroutine that tries it or waits out its pause. The
//     goroutine that calls the Deduper changes no message, since it may be left behind.
//
// # How a failed batch is retried
//
// A batch is never retried as such. Each of its messages gets an outcome and goes back to the schedule,
// which forms new batches, oldest message first.
//
// The handler is given only the messages whose keys the try has claimed, each key once. Of the others, those
// that were done before are acknowledged. Those that are in flight elsewhere, or meet an outage, are put on hold:
// they are tried again after pauses that grow from 50 ms to 1 s. An inbox waits for another transaction instead.
// The followers of a message on hold are not given to the handler either: they are deferred, as below.
// A message that was on hold later shares a batch only with others that were.
//
// The handler can fail in two ways.
//
// It names the messages that have failed, by Partial, or by a nak or a reject that its adapter turns into
// one. Any error of a handler that was given one message names that message.
//
//   - Each named message uses up an attempt. With a Guard, a final error is recorded instead, and the
//     message is done. With an inbox, a final error counts as Permanent.
//   - A Guard records the other messages, which are done. An inbox rolls the whole transaction back,
//     and the others are tried again with no pause, at no cost.
//   - The followers of a named message are deferred, whatever the handler did with them or said of them.
//     They are not recorded, use up no attempt, and run again once that message has its verdict.
//
// Or it fails as a whole, by any other error or a panic. The batch is then split, and no message uses up an
// attempt, even if the error is Permanent or final. An inbox's batch whose commit fails is split too.
//
//   - A Guard records each message that the handler has acknowledged, follower or not, and frees the other keys.
//     Effects that the handler had for those others will repeat. An inbox rolls all back, and ignores acks.
//   - The messages that are left get a new limit: the largest power of two below their number. So 500 come
//     back as 256 and 244. The part that fails is split again, until the failing message is alone, and so named.
//   - The parts run with no pause, side by side unless they keep an order. They do pause if the error is a
//     RetryAfter, or if so many tries have failed in a row that the handler seems to be down (paceSplits).
//
// A message that has used up an attempt becomes a dead letter if its error is Permanent, or the attempt was
// its last by MaxAttempts or by the broker's limit. Otherwise it waits for a backoff, or for a longer RetryAfter.
// It waits at the broker if that can delay it (Delivery.Attempt), it is in no group, and it has deliveries to
// spare. Else it waits in place, with no slot. Its limit is then MaxBatch again, among messages that have failed.
// With no DeadLetter, a message that is out of attempts goes on in the same way, every MaxBackoff. Only a
// Permanent failure of a last delivery is left to the broker.
//
// Four things can change that course:
//
//   - An inbox that loses its connection runs the batch again whole, once, at no cost (invariant 3).
//   - A handler that hangs beyond a MaxRun is left behind (hang.go). What it has acknowledged is done.
//     A message on its first delivery goes back to the broker, unless it is in a group or that delivery is
//     its last. The others are split, or use up an attempt if alone. A message that is alone and has an
//     Attempt always uses one up.
//   - A crash leaves no outcome at all. The broker delivers the messages again, and those that keep coming
//     back run one at a time as suspects, and in the end become dead letters (suspect.go).
//   - While bad messages come close together, new batches start smaller (the window in schedule.go).
//
// # An example
//
// Messages 1 to 8 arrive together, in no group. Concurrency is 1, MaxAttempts is 3, and retries are in place.
// The handler works through its batch, and returns a plain error whenever it comes to message 6.
//
//	run   batch      result
//	1     1 to 8     fails as a whole; the limit is now 4
//	2     1 2 3 4    done
//	3     5 6 7 8    fails as a whole; the limit is now 2
//	4     5 6        fails as a whole; the limit of these two is now 1
//	5     5          done
//	6     6          attempt 1 fails; it waits for 100 to 200 ms
//	7     7 8        done
//	8     6          attempt 2 fails; it waits for 200 to 400 ms
//	9     6          attempt 3 fails; it becomes a dead letter
//
// With a Guard, messages 1 to 4 have had their effects twice, and message 5 four times. An inbox makes the
// same runs, but rolls back each one that fails, so each message's writes are committed once.
// If the eight are one group, 7 and 8 wait until 6 is a dead letter.
//
// If the handler returns a Partial that names message 6, attempt 1 fails in the first run, and the runs are:
//
//	a Guard                  1 to 8 | 6 | 6
//	an inbox                 1 to 8 | 1 2 3 4 5 7 8 | 6 | 6
//	a Guard, and one group   1 to 8 | 6 | 6 | 7 8
//	an inbox, and one group  1 to 8 | 1 2 3 4 5 | 6 | 6 | 7 8
//
// # Locks
//
// Stream.mu and heartbeats.mu are each taken alone. Stream.mu is never held while the Deduper, the
// Broker or the user's code is called. heartbeats.mu is held during a call of Heartbeat.
