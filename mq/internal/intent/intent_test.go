package intent

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/dedup/dedup/mq/internal/failure"
)

func TestAFailedBatchWaitsForTheLongestDelayThatWasAskedFor(t *testing.T) {
	intents := make([]Intent, 4)
	_, _, _ = intents[0].RetryAfter(time.Minute), intents[1].RetryAfter(time.Hour), intents[2].Refuse()
	err := RunBatch(t.Context(), intents, func() error { return io.EOF })
	if later, _ := errors.AsType[failure.Later](err); later.Delay != time.Hour || !errors.Is(err, io.EOF) {
		t.Errorf("RunBatch = %v, with a delay of %v", err, later.Delay)
	}
}
