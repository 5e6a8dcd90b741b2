package dedupsarama

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"
)

// repeatAfter keeps a fault that lasts from being logged for each partition, each second.
const repeatAfter = time.Minute

// warnings is a log that leaves out what it has said lately.
type warnings struct {
	ctx    context.Context
	logger *slog.Logger

	mu     sync.Mutex
	recent map[string]time.Time // when each was logged
}

func newWarnings(ctx context.Context, logger *slog.Logger) *warnings {
	return &warnings{ctx: ctx, logger: logger, recent: map[string]time.Time{}}
}

func (w *warnings) log(message string, args ...any) {
	whole := fmt.Sprint(message, args)
	w.mu.Lock()
	maps.DeleteFunc(w.recent, func(_ string, logged time.Time) bool { return time.Since(logged) >= repeatAfter })
	_, isRepeat := w.recent[whole]
	if !isRepeat {
		w.recent[whole] = time.Now()
	}
	w.mu.Unlock()
	if !isRepeat {
		w.logger.WarnContext(w.ctx, message, args...)
	}
}
