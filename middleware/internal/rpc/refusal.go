package rpc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

const (
	refusalDomain  = "dedup"
	reasonInFlight = "IN_FLIGHT"
)

// A refusal is the answer to a call whose handler did not run.
type refusal struct {
	code    code.Code
	reason  string
	message string
	retry   *errdetails.RetryInfo // may be nil
	cause   error                 // may be nil; only for the log, since it names the store, which is not the client's business
}

func (r *refusal) Error() string { return r.message }

// status has an ErrorInfo, by which a client tells a refusal from the handler's own errors.
func (r *refusal) status() *spb.Status {
	info := &errdetails.ErrorInfo{Domain: refusalDomain, Reason: r.reason}
	if r.retry != nil {
		return newStatus(r.code, r.message, r.retry, info)
	}
	return newStatus(r.code, r.message, info)
}

func newStatus(c code.Code, message string, details ...proto.Message) *spb.Status {
	s := &spb.Status{Code: int32(c), Message: message}
	for _, detail := range details {
		wrapped, _ := anypb.New(detail) // fails only for text that is not UTF-8
		s.Details = append(s.Details, wrapped)
	}
	return s
}

var errUnknownCaller = &refusal{code: code.Code_UNAUTHENTICATED, reason: "UNKNOWN_CALLER", message: "the server cannot tell who made this call"}

func (s *Server) missingKey() *refusal {
	message := "this call needs an idempotency key"
	if !s.hasOwnKeys {
		message += " in " + s.framework.KeyPlace
	}
	return &refusal{code: code.Code_INVALID_ARGUMENT, reason: "MISSING_KEY", message: message}
}

func invalidKey(err error) *refusal {
	return &refusal{code: code.Code_INVALID_ARGUMENT, reason: "INVALID_KEY", message: err.Error()}
}

// refusalFor returns the refusal for an error of the Guard's or of this package's.
func (s *Server) refusalFor(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	switch {
	case errors.Is(err, dedup.ErrInFlight):
		return &refusal{code: code.Code_ABORTED, reason: reasonInFlight, retry: &errdetails.RetryInfo{RetryDelay: durationpb.New(s.retryAfter)},
			message: "a call with this idempotency key is still running"}
	case errors.Is(err, dedup.ErrMismatch):
		return &refusal{code: code.Code_INVALID_ARGUMENT, reason: "MISMATCH",
			message: "this idempotency key was used for a different request"}
	case errors.Is(err, dedup.ErrUnknownOutcome) && errors.Is(err, dedup.ErrNoResult):
		return &refusal{code: code.Code_UNKNOWN, reason: "UNKNOWN_OUTCOME",
			message: "a call with this idempotency key was cut short, and may have taken effect"}
	case errors.Is(err, dedup.ErrNoResult):
		return &refusal{code: code.Code_ALREADY_EXISTS, reason: "NO_RESPONSE",
			message: "a call with this idempotency key was processed, but its response was not kept"}
	case errors.Is(err, dedup.ErrUnavailable):
		return &refusal{code: code.Code_UNAVAILABLE, reason: "UNAVAILABLE", cause: err,
			message: "cannot check for duplicates; the call was not processed"}
	default:
		return &refusal{code: code.Code_INTERNAL, reason: "INTERNAL", cause: err,
			message: "the call was not processed"}
	}
}

// refuse logs why a call's handler did not run, and returns the error for the client. key is empty if the call has none yet.
func (s *Server) refuse(ctx context.Context, method string, c Call, key string, err error) error {
	r := s.refusalFor(err)
	// A metric spells the reason as it does for HTTP, so that one alert serves both.
	reason := strings.ReplaceAll(strings.ToLower(r.reason), "_", "-")
	s.observe(ctx, method, dedup.Event{Outcome: dedup.OutcomeRefused, Reason: reason, Err: r.cause})
	if r.retry != nil {
		c.Advise(s.pushback())
	}

	level := slog.LevelDebug
	attrs := []any{"method", method}
	if r.cause != nil {
		level = slog.LevelError
		attrs = append(attrs, "error", r.cause)
	}
	attrs = append(attrs, "status", r.message)
	if key != "" {
		attrs = append(attrs, "key", call.StoredKey(s.guard.Settings().Namespace, call.KindDo, key))
	}
	cmp.Or(s.logger, slog.Default()).Log(ctx, level, "dedup: refused a call", attrs...)
	return s.framework.Errors.New(r.status(), nil)
}

// pushback says a second time when to try again. Applications read the RetryInfo, but gRPC's
// own retry policy reads only this trailer, which is an int32 of milliseconds.
func (s *Server) pushback() Fields {
	milliseconds := int64((s.retryAfter-1)/time.Millisecond) + 1 // rounded up
	return Fields{pushbackName: {strconv.FormatInt(min(milliseconds, math.MaxInt32), 10)}}
}
