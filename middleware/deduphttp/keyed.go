package deduphttp

import (
	"context"
	"encoding/binary"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/hostname"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A keyedRoute is what [Idempotency] and [Webhook] have in common: it runs the handler once for a key, and stores the response.
type keyedRoute struct {
	route
	mode keyedMode

	wait, resumable dedup.CallOption
	retention       time.Duration
	retryAfter      time.Duration // 0 for no such header
	anyHost         bool
	optionalKey     bool
	keep            func(status int, header http.Header) bool // nil for the mode's rule by status

	idempotencyOnly // a Webhook refuses these
}

// A keyedMode is what differs between [Idempotency] and [Webhook].
type keyedMode interface {
	rehearsable
	// handle is the mode's part in [route.protect].
	handle(w http.ResponseWriter, req *request, next http.Handler) error
	// isBodyTaken reports whether outer middleware has consumed r's body. body is what could still be read.
	isBodyTaken(r *http.Request, body []byte) bool
}

func (k *keyedRoute) apply(opts []IdempotencyOption) {
	for _, opt := range opts {
		opt.applyKeyed(k)
	}
	require(!k.isResumable() || !k.optionalKey,
		"Resumable does not go with OptionalKey: a request without a key has nowhere to keep its steps")
	require(!k.isResumable() || k.reporter == nil,
		"Resumable does not go with ReportOnly: a handler that runs unprotected has nowhere to keep its steps")
}

func (k *keyedRoute) isResumable() bool { return k.resumable == dedup.Resumable() }

func (k *keyedRoute) middleware(next http.Handler) http.Handler {
	switch {
	case k.reporter != nil:
		return k.rehearse(next, k.mode)
	case k.optionalKey:
		return k.unlessKeyless(k.protect(next, k.mode.handle), next)
	default:
		return k.protect(next, k.mode.handle)
	}
}

// hostOf returns "" for a request that counts as one to any host.
func (k *keyedRoute) hostOf(req *request) string {
	if k.anyHost {
		return ""
	}
	return hostname.Of(req.Host)
}

// runOnce claims the request's key and lets the handler answer, and then returns nil, nil.
// For a duplicate it writes nothing, and returns the first response or why there is none.
func (k *keyedRoute) runOnce(w http.ResponseWriter, req *request, next http.Handler, opts ...dedup.CallOption) (*response, error) {
	var tooLate error // why the handler's context had ended by the time that the key was won
	work := func(ctx context.Context) ([]byte, error) {
		// A handler that began now would leave its outcome unknown for nothing.
		tooLate = context.Cause(ctx)
		if tooLate != nil {
			return nil, problemBecause(ProblemUnavailable, tooLate)
		}
		return k.record(ctx, w, req, next)
	}
	opts = append(opts, k.wait, k.resumable, dedup.Retention(k.retention), call.NewPrivate())
	result, err := dedup.Do(req.ctx, k.guard, req.claimed, work, opts...)
	switch {
	case tooLate != nil:
		return nil, problemBecause(ProblemUnavailable, tooLate)
	case result.Ran:
		return nil, nil
	case errors.Is(err, dedup.ErrInFlight):
		k.setRetryAfter(w.Header())
		return nil, newProblem(ProblemInFlight)
	case err != nil:
		return nil, err
	case len(result.Value) == 0:
		return nil, dedup.ErrNoResult
	}
	return decodeResponse(result.Value)
}

// checkOnce is what runOnce does with the store, under [ReportOnly]. Of a response it stores only the status,
// and not in the form of a response: a tool would show that as the outcome of a request whose duplicates have all run.
func (k *keyedRoute) checkOnce(ctx context.Context, c *check, key string, opts ...dedup.CallOption) error {
	work := func(ctx context.Context) ([]byte, error) {
		end := c.holdUntilEnd(ctx)
		switch {
		case end.verdict == outcome.Free:
			return nil, errFree
		case end.verdict == outcome.Unknown || !end.canBeReplayed:
			return nil, nil
		default:
			return binary.BigEndian.AppendUint16(nil, uint16(end.status)), nil
		}
	}
	key = c.useKey(call.KindDo, key)
	opts = append(opts, dedup.Retention(k.retention))
	result, err := dedup.Do(ctx, k.guard, key, work, opts...)
	mayWait := k.wait != dedup.CallOption{}
	if mayWait && errors.Is(err, dedup.ErrInFlight) {
		c.giveUpTurns() // or the check that this one waits for would be waiting for this one
		result, err = dedup.Do(ctx, k.guard, key, work, append(opts, k.wait)...)
	}
	switch {
	case result.Ran:
		return nil
	case errors.Is(err, dedup.ErrInFlight):
		return newProblem(ProblemInFlight)
	case err == nil && len(result.Value) == 0:
		return dedup.ErrNoResult
	default:
		return err
	}
}

func (k *keyedRoute) setRetryAfter(header http.Header) {
	if k.retryAfter > 0 {
		seconds := (k.retryAfter-1)/time.Second + 1 // rounded up
		header.Set("Retry-After", strconv.FormatInt(int64(seconds), 10))
	}
}

// An IdempotencyOption configures [Idempotency] or [Webhook]. Every [Option] is one.
type IdempotencyOption interface{ applyKeyed(*keyedRoute) }

type keyedOption func(*keyedRoute)

func (o keyedOption) applyKeyed(k *keyedRoute) { o(k) }

// AnyHost is for a service that has several names, where a retry or a redelivery may come to another name than the first request did.
// By default two names are two services or tenants, and a request to one never gets the response of the other.
func AnyHost() IdempotencyOption {
	return keyedOption(func(k *keyedRoute) { k.anyHost = true })
}

// OptionalKey lets a request without a key through untouched, whatever its caller and its size.
// Only if [KeyFrom] reads the body does [MaxBody] limit how far it may look.
func OptionalKey() IdempotencyOption {
	return keyedOption(func(k *keyedRoute) { k.optionalKey = true })
}

// Wait makes a duplicate wait up to d for the first response, before it gets a 409.
// If the first request fails meanwhile, one duplicate runs in its place.
func Wait(d time.Duration) IdempotencyOption {
	require(d >= 0, "Wait is %v, and must not be negative", d)
	return keyedOption(func(k *keyedRoute) { k.wait = dedup.Wait(d) })
}

// RetryAfter sets that header of the 409, rounded up to seconds. The default is 1 s, and no header for a [Webhook].
func RetryAfter(d time.Duration) IdempotencyOption {
	requirePositive("RetryAfter", d)
	return keyedOption(func(k *keyedRoute) { k.retryAfter = d })
}

// Retention sets how long a response is kept. The default is the Guard's
// retention, which is 24 h unless set. A [Webhook] has a longer one.
func Retention(d time.Duration) IdempotencyOption {
	requirePositive("Retention", d)
	return keyedOption(func(k *keyedRoute) { k.retention = d })
}

// Keep decides which responses are stored and replayed, in place of the rule by status. Any other
// frees its key for a retry, unless the handler's context had ended: then a retry gets a 410.
// keep gets the handler's status and headers, and must not change them.
//
// keep is not asked about a panic that reaches this middleware, or a handler that was cancelled and did not answer. A 5xx under [Resumable]
// frees the key whatever keep says, and so does all but a 2xx in a [Webhook].
// For a failure that only the body shows, see [Discard].
func Keep(keep func(status int, header http.Header) bool) IdempotencyOption {
	require(keep != nil, "the function of Keep is nil")
	return keyedOption(func(k *keyedRoute) { k.keep = keep })
}

// Resumable lets the handler use [dedup.Step], so that a client's retry goes on where a 5xx, a
// panic, a cancellation or a crash has left off. Answer a step's error with a 5xx unless it is [dedup.Final].
//
// Once the handler has called Step or [dedup.StepKey], or has crashed, the key stays tied to that
// query and body, and others get a 422. It does not go with [OptionalKey] or [KeepServerErrors].
func Resumable() IdempotencyOption {
	return keyedOption(func(k *keyedRoute) { k.resumable = dedup.Resumable() })
}
