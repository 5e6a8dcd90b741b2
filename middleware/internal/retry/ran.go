package retry

import (
	"slices"

	"github.com/dedup/dedup/middleware/internal/ran"
)

// WouldRunAgain reports whether the values of a response's [ran.Header] or [ran.Trailer] forbid another try.
// A value that is not known here forbids it too, since a needless failure costs less than a second effect.
func WouldRunAgain(marks []string) bool {
	return slices.ContainsFunc(marks, func(mark string) bool { return mark != ran.Resumable })
}
