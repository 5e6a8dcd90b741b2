// Package dedupwatermill keeps a duplicate message from running its Watermill handler again, on any of Watermill's brokers.
//
// With a [dedup.Guard] the effect is at least once: it repeats if the process dies between the effect and
// its record, or the store fails to keep that record. With an inbox, writes through box.Tx(msg.Context())
// happen exactly once, while the marks are kept.
//
// Add the middleware last, so that it sees what the handler itself returns:
//
//	router.AddMiddleware(poisonQueue, retry.Middleware, middleware.Recoverer, dedupwatermill.Middleware(guard, "billing"))
//
// A failure that is hidden inside it counts as done, and an inbox then commits the failed work. IgnoreErrors hides
// failures, and so does AckCommandHandlingErrors in a CQRS processor. A PoisonQueue inside it is noticed. For that, a dead
// letter that comes back to the handler that failed it loses the metadata "handler_poisoned".
//
// A transaction must begin and commit inside it. If one around it rolls back, the message stays done without its writes.
// So under a Guard, do not write through the TxFromContext of Watermill's SQL subscriber, which commits after the Ack.
//
// A message that is poisoned twice keeps its UUID. Watermill's Requeuer gets both dead letters. Any other reader
// of the poison topic takes the second for a copy, unless you give it an [ID] that tells them apart.
//
// # What happens to a message
//
//   - If the handler returns nil, the message is done, and no copy of it runs.
//   - If the handler returns an error, panics or calls Nack, nothing is recorded. Retries and dead letters
//     are left to Watermill's Retry and PoisonQueue, which do not know [mq.Permanent] or [mq.RetryAfter].
//   - A [dedup.Final] error is logged under a Guard, and the message is done. Under an inbox it is a failure.
//   - While a copy runs elsewhere or the store is down, the message waits. If its context ends, as at
//     shutdown or by Timeout, it gets a Nack and no error, so PoisonQueue does not take it.
//   - A message that has had its Ack, as from InstantAck, cannot go back. It waits until the Guard closes,
//     and its handler's context does not end with the delivery's.
//   - A handler that fails because its lease or its inbox's connection was lost runs once more.
//
// A message without an id fails with [mq.ErrNoID]. That error and the two below come after a second, since a
// broker may deliver the message again at once. Without a PoisonQueue, it does so for ever.
// The log is [log/slog.Default].
//
// # Outputs
//
// The router publishes the messages that a handler returns only after the work is recorded, and that can fail.
// So a Guard keeps them in the record, and each duplicate publishes them again, with the same UUIDs, metadata and
// payloads. Their consumers must deduplicate too. If the outputs take more than [dedup.MaxResult], the first
// delivery still publishes them, and a duplicate fails with [dedup.ErrNoResult].
//
// An inbox keeps no outputs. There an output fails with [dedup.ErrInvalid] and is rolled back, so write it to
// an outbox table in the transaction instead. A wrapper of a Guard keeps outputs if it is an [mq.Transactor] and passes
// the options of Once on. With any other, the first output fails in the same way, and since nothing is rolled
// back, so does every later message of that handler, without a run.
//
// What a handler publishes by itself, as through a CQRS bus, is an effect like any other.
package dedupwatermill
