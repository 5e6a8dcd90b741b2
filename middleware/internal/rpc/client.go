package rpc

import (
	"math"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"

	"github.com/dedup/dedup/middleware/internal/ran"
	"github.com/dedup/dedup/middleware/internal/retry"
)

// HasKey reports whether a caller has set its own key, given the values of [KeyName].
func HasKey(values []string) bool { return strings.TrimSpace(strings.Join(values, "")) != "" }

// OutcomeOf says whether a try that has ended with s is worth repeating, and which delay the server has asked for. s is nil for a success.
// It never returns [retry.Disconnected], since only the adapter can tell that a status is not the server's.
func OutcomeOf(s *spb.Status, trailer Fields) (outcome retry.Outcome, delay time.Duration) {
	// The header of a replay would not do here, since the connection may have been lost after it.
	isReplay := len(trailer[ReplayedName]) > 0
	delay, allowsRetry := pushbackOf(trailer)
	if isReplay || !allowsRetry || ran.ForbidsRetry(trailer[ran.Trailer]) {
		return retry.Final, 0
	}

	isInFlight := false
	for _, wrapped := range s.GetDetails() {
		detail, _ := wrapped.UnmarshalNew() // one that cannot be decoded says nothing
		switch detail := detail.(type) {
		case *errdetails.RetryInfo:
			delay = max(delay, detail.GetRetryDelay().AsDuration())
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == refusalDomain && detail.GetReason() == reasonInFlight {
				isInFlight = true
			}
		}
	}
	switch {
	case code.Code(s.GetCode()) == code.Code_ABORTED && isInFlight:
		return retry.InFlight, delay
	case code.Code(s.GetCode()) == code.Code_UNAVAILABLE:
		return retry.Unavailable, delay
	default:
		return retry.Final, 0
	}
}

// pushbackOf reads the trailer as grpc-go does: anything but one number that is not negative forbids a retry.
func pushbackOf(trailer Fields) (delay time.Duration, allowsRetry bool) {
	values := trailer[pushbackName]
	if len(values) == 0 {
		return 0, true
	}
	milliseconds, err := strconv.Atoi(values[0])
	if err != nil || milliseconds < 0 || len(values) > 1 {
		return 0, false
	}
	return time.Duration(min(milliseconds, math.MaxInt32)) * time.Millisecond, true
}
