package deduphttp

import (
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/dedup/dedup/middleware/internal/ran"
	"github.com/dedup/dedup/middleware/internal/retry"
)

// shouldRetryHeader is how Stripe, and servers that follow it, say whether a failure is worth another try.
const shouldRetryHeader = "Stripe-Should-Retry"

// forbidsRetry reports whether the server has said that the request must not be sent again.
func forbidsRetry(resp *http.Response) bool {
	// On a success, Stripe's "false" only means that no retry is needed. One whose body breaks off still needs it.
	isDeclined := resp.StatusCode >= http.StatusBadRequest && resp.Header.Get(shouldRetryHeader) == "false"
	return isDeclined || ran.ForbidsRetry(resp.Header.Values(ran.Header))
}

// outcomeOfResponse says whether a response is worth another try, by its status and headers.
func outcomeOfResponse(resp *http.Response) retry.Outcome {
	if resp.StatusCode < http.StatusBadRequest || resp.Header.Get(replayedHeader) == "true" {
		return retry.Final
	}
	isInvited := resp.Header.Get(shouldRetryHeader) == "true"
	switch resp.StatusCode {
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return retry.Unavailable
	case http.StatusConflict:
		// Our own refusals say what they are. The 409 of a Lock is final, since a retry after its window would run.
		refusal := ProblemType(resp.Header.Get(refusalHeader))
		isForeignInFlight := refusal == "" && (isInvited || resp.Header.Get("Retry-After") != "")
		if refusal == ProblemInFlight || isForeignInFlight {
			return retry.InFlight
		}
		return retry.Final
	}
	if isInvited {
		return retry.Unavailable
	}
	return retry.Final
}

// hasWrongLength reports whether r's body differs in size from its ContentLength. It measures a copy, since
// the errors of net/http do not tell a wrong ContentLength from a lost connection.
func hasWrongLength(r *http.Request) bool {
	if r.ContentLength <= 0 || r.GetBody == nil {
		return false
	}
	body, err := r.GetBody()
	if err != nil {
		return false
	}
	defer body.Close()
	length, err := io.Copy(io.Discard, io.LimitReader(body, r.ContentLength+1))
	return err == nil && length != r.ContentLength
}

// retryAfterOf returns no delay for a response that does not say.
func retryAfterOf(header http.Header) time.Duration {
	text := strings.TrimSpace(header.Get("Retry-After"))
	if at, err := http.ParseTime(text); err == nil {
		// The date is by the server's clock, which may differ from ours.
		if sent, err := http.ParseTime(header.Get("Date")); err == nil {
			return at.Sub(sent)
		}
		return time.Until(at)
	}
	seconds, _ := strconv.ParseFloat(text, 64) // 0 for what is no number, and infinity for one that is too large
	if seconds < 0 || math.IsNaN(seconds) {
		return 0
	}
	return time.Duration(min(seconds, math.MaxInt32) * float64(time.Second))
}
