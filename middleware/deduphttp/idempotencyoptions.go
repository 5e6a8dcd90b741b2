package deduphttp

import (
	"net/http"
	"slices"
	"time"

	"github.com/dedup/dedup"
)

// An IdempotencyOption configures [Idempotency] or [Webhook]. Every [Option] is one.
type IdempotencyOption interface{ applyIdempotency(*idempotency) }

type idempotencyOption func(*idempotency)

func (o idempotencyOption) applyIdempotency(i *idempotency) { o(i) }

// AnyHost is for a service that has several names, where a retry or a redelivery may come to another than the first did.
// By default two names are two services or tenants, and a request to one never gets the response of the other.
func AnyHost() IdempotencyOption {
	return idempotencyOption(func(i *idempotency) { i.anyHost = true })
}

// OptionalKey lets a request without a key through untouched, whatever its caller and its size.
// Only if [KeyFrom] reads the body does [MaxBody] limit how far it may look.
func OptionalKey() IdempotencyOption {
	return idempotencyOption(func(i *idempotency) { i.optionalKey = true })
}

// KeyFrom takes the key from elsewhere than the Idempotency-Key header, such as another
// header or a form field. key may read the body, and returns "" if there is none.
func KeyFrom(key func(*http.Request) string) IdempotencyOption {
	require(key != nil, "the function of KeyFrom is nil")
	return idempotencyOption(func(i *idempotency) { i.keyFrom = key })
}

// Wait makes a duplicate wait up to d for the first response, before it gets a 409.
// If the first request fails meanwhile, one duplicate runs in its place.
func Wait(d time.Duration) IdempotencyOption {
	require(d >= 0, "Wait is %v, and must not be negative", d)
	return idempotencyOption(func(i *idempotency) { i.wait = dedup.Wait(d) })
}

// RetryAfter sets that header of the 409, rounded up to seconds. The default is 1 s.
func RetryAfter(d time.Duration) IdempotencyOption {
	requirePositive("RetryAfter", d)
	return idempotencyOption(func(i *idempotency) { i.retryAfter = d })
}

// Retention sets how long a response is kept. The default is the Guard's
// retention, which is 24 h unless set.
func Retention(d time.Duration) IdempotencyOption {
	requirePositive("Retention", d)
	return idempotencyOption(func(i *idempotency) { i.retention = d })
}

// Keep decides which responses are stored and replayed, in place of the rule by status. Any other
// frees its key for a retry. final gets the handler's status and headers, and must not change them.
//
// final is not asked about a panic, or a handler that was cancelled and did not answer. A 5xx under [Resumable]
// frees the key whatever it says, and so does all but a 2xx in a [Webhook]. For a failure that only the body shows, see [Discard].
func Keep(final func(status int, header http.Header) bool) IdempotencyOption {
	require(final != nil, "the function of Keep is nil")
	return idempotencyOption(func(i *idempotency) { i.keep = final })
}

// CompareFields takes a request for a retry if these fields are the same, whatever else its query and body hold,
// as for a client that sends the time in each try. It finds them as [Fields] does, and a request without one gets a 400.
// With no names, neither query nor body counts.
//
// To add it to a route, or to change it, gives the retries of earlier requests a 422.
func CompareFields(names ...string) IdempotencyOption {
	require(!slices.Contains(names, ""), "CompareFields has an empty name")
	return idempotencyOption(func(i *idempotency) { i.narrowed, i.fields = true, union(i.fields, names) })
}

// KeepServerErrors replays a 5xx too, for a handler that may fail after its effect.
func KeepServerErrors() IdempotencyOption {
	return idempotencyOption(func(i *idempotency) { i.keepServerErrors = true })
}

// Resumable lets the handler use [dedup.Step], so that a client's retry goes on where a 5xx, a
// panic, a cancellation or a crash has left off. Answer a step's error with a 5xx unless it is [dedup.Final].
//
// Once the handler has called Step or [dedup.StepKey], or has crashed, the key stays tied to that
// query and body, and others get a 422. It does not go with [OptionalKey] or [KeepServerErrors].
func Resumable() IdempotencyOption {
	return idempotencyOption(func(i *idempotency) { i.resumable = dedup.Resumable() })
}
