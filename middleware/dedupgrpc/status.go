package dedupgrpc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/record"
)

const (
	refusalDomain  = "dedup"
	reasonInFlight = "IN_FLIGHT"
)

var errUnknownCaller = refusal(codes.Unauthenticated, "UNKNOWN_CALLER", "the server cannot tell who made this call")

// refusal carries an ErrorInfo, by which a client tells it from the handler's own errors.
func refusal(code codes.Code, reason, message string, details ...protoadapt.MessageV1) error {
	// It fails only for the code OK, or a detail that cannot be encoded.
	s, _ := status.New(code, message).WithDetails(append(details, &errdetails.ErrorInfo{Domain: refusalDomain, Reason: reason})...)
	return s.Err()
}

func (i *interceptor) missingKey() error {
	message := "this call needs an idempotency key"
	if i.keyFrom == nil {
		message += ` in the metadata "idempotency-key"`
	}
	return refusal(codes.InvalidArgument, "MISSING_KEY", message)
}

func invalidKey(err error) error { return refusal(codes.InvalidArgument, "INVALID_KEY", err.Error()) }

// inFlight says in two ways when to try again. Applications read RetryInfo, but gRPC's
// own retry policy reads only the trailer, which is an int32 of milliseconds.
func (i *interceptor) inFlight(ctx context.Context) error {
	pushback := min(int64((i.retryAfter-1)/time.Millisecond)+1, math.MaxInt32)
	_ = grpc.SetTrailer(ctx, metadata.Pairs(pushbackTrailer, strconv.FormatInt(pushback, 10))) // fails only if the client has gone
	return refusal(codes.Aborted, reasonInFlight, "a call with this idempotency key is still running",
		&errdetails.RetryInfo{RetryDelay: durationpb.New(i.retryAfter)})
}

// statusOf is for the errors of a call whose handler did not run.
func (i *interceptor) statusOf(ctx context.Context, method, key string, err error) error {
	var answer, cause error
	switch {
	case errors.Is(err, dedup.ErrInFlight):
		answer = i.inFlight(ctx)
	case errors.Is(err, dedup.ErrMismatch):
		answer = refusal(codes.InvalidArgument, "MISMATCH", "this idempotency key was used for a different request")
	case errors.Is(err, dedup.ErrUnknownOutcome) && errors.Is(err, dedup.ErrNoResult):
		answer = refusal(codes.Unknown, "UNKNOWN_OUTCOME", "a call with this idempotency key was cut short, and may have taken effect")
	case errors.Is(err, dedup.ErrNoResult):
		answer = refusal(codes.AlreadyExists, "NO_RESPONSE", "a call with this idempotency key was processed, but its response was not kept")
	case errors.Is(err, dedup.ErrUnavailable):
		answer, cause = refusal(codes.Unavailable, "UNAVAILABLE", "cannot check for duplicates; the call was not processed"), err
	default:
		answer, cause = refusal(codes.Internal, "INTERNAL", "the call was not processed"), err
	}
	return i.refuse(ctx, method, key, answer, cause)
}

// refuse logs the answer, and returns it. key is empty if the call has none yet. A cause goes
// only to the log, since it names the store, which is not the client's business.
func (i *interceptor) refuse(ctx context.Context, method, key string, answer, cause error) error {
	level, attrs := slog.LevelDebug, []any{"method", method}
	if cause != nil {
		level, attrs = slog.LevelError, append(attrs, "error", cause)
	}
	if attrs = append(attrs, "status", status.Convert(answer).Message()); key != "" {
		attrs = append(attrs, "key", record.PrefixOf(i.guard.Settings().Namespace).Key(record.KindDo, key))
	}
	cmp.Or(i.logger, slog.Default()).Log(ctx, level, "dedup: refused a call", attrs...)
	return answer
}
