package call

import (
	"fmt"
	"slices"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/record"
)

// An OptionName is the name of the function in package dedup that makes the option.
type OptionName string

// The options.
const (
	TTL         OptionName = "TTL"
	Retention   OptionName = "Retention"
	Lease       OptionName = "Lease"
	MaxRun      OptionName = "MaxRun"
	Wait        OptionName = "Wait"
	Fingerprint OptionName = "Fingerprint"
	Resumable   OptionName = "Resumable"

	// Only adapters pass the rest, which package dedup has no functions for.

	InOrder OptionName = "InOrder" // has a batch recorded in the order of its keys
	Host    OptionName = "Host"    // see [NewHost]
	Private OptionName = "Private" // see [NewPrivate]
	Detail  OptionName = "Detail"  // see [NewDetail]
	Keep    OptionName = "Keep"    // see [NewKeep]
	OwnerOf OptionName = "OwnerOf" // see [NewOwnerOf]
)

// An Option is what a dedup.CallOption is made of. The two convert to each other, and so
// this package can read one while its fields stay hidden from users.
type Option = struct {
	name        OptionName
	duration    time.Duration
	fingerprint record.Fingerprint
	detailer    Detailer
	result      *Result
	key         string
}

// NewOption returns the option of that name, with d if it takes a duration.
func NewOption(name OptionName, d time.Duration) Option { return Option{name: name, duration: d} }

// NewFingerprint returns the option [Fingerprint].
func NewFingerprint(b []byte) Option {
	return Option{name: Fingerprint, fingerprint: record.FingerprintOf(b)}
}

// NewHost returns the option that ties a key to the host that was asked, so that a call for another host
// gets ErrMismatch. An empty host matches every other.
func NewHost(host string) Option {
	return Option{name: Host, fingerprint: record.FingerprintOf([]byte(host))}
}

// NewPrivate returns the option that keeps a call's outcome out of the store in clear. A Guard
// without encryption keys seals it under a key that is derived from the call's own.
func NewPrivate() Option { return Option{name: Private} }

// NewDetail returns the option that stores a detail with the final errors of a call, and with those of the steps and calls inside it.
func NewDetail(d Detailer) Option { return Option{name: Detail, detailer: d} }

// A Result carries bytes to and from the record of a Once.
type Result struct {
	// Bytes are set by the work, or for a duplicate by the Guard.
	Bytes []byte
	// IsKept is set by the Guard before the work runs. It stays false if a wrapper has dropped the option.
	IsKept bool
}

// NewKeep returns the option that has Once store and replay r.Bytes, as Do does with a []byte.
// It is for an adapter that needs a result, and must not bypass the Once of a user's wrapper.
func NewKeep(r *Result) Option { return Option{name: Keep, result: r} }

// AnyOwner is the owner of a key whose record was stored without one. It is part of the stored format.
const AnyOwner = "*"

// NewOwnerOf returns the option for a Transition whose state names the owner of key, which is that of a Do.
// If key has a record already, the step goes to [AnyOwner] in place of the state that was asked for.
func NewOwnerOf(key string) Option { return Option{name: OwnerOf, key: key} }

// Settings are those of one call.
type Settings struct {
	TTL         time.Duration // of the lock, the token or the lease
	Retention   time.Duration
	MaxRun      time.Duration
	Wait        time.Duration
	Fingerprint record.Fingerprint
	Resumable   bool
	InOrder     bool
	Private     bool
	Detailer    Detailer
	Result      *Result
	OwnerOf     string

	// KeepsOverdue means that work keeps its key after MaxRun. It is so unless the user has set a MaxRun.
	KeepsOverdue bool

	host record.Fingerprint // Apply adds it to Fingerprint
}

// Apply returns s as opts change it. It refuses an option that is not among the allowed ones, in an error that names method.
func Apply[O ~Option](s Settings, method string, opts []O, allowed ...OptionName) (Settings, error) {
	for _, o := range opts {
		opt := Option(o)
		if opt.name != "" && !slices.Contains(allowed, opt.name) {
			return s, fmt.Errorf("%w: the option %s does not apply to %s", backend.ErrInvalid, opt.name, method)
		}
		if err := s.apply(opt); err != nil {
			return s, err
		}
	}
	s.Fingerprint = s.Fingerprint.At(s.host)
	return s, nil
}

func (s *Settings) apply(opt Option) error {
	switch opt.name {
	case TTL, Lease:
		return SetDuration(&s.TTL, string(opt.name), opt.duration)
	case Retention:
		return SetDuration(&s.Retention, string(opt.name), opt.duration)
	case MaxRun:
		s.KeepsOverdue = false
		return SetDuration(&s.MaxRun, string(opt.name), opt.duration)
	case Wait:
		if opt.duration < 0 {
			return fmt.Errorf("%w: the Wait is %v, and must not be negative", backend.ErrInvalid, opt.duration)
		}
		s.Wait = opt.duration
	case Fingerprint:
		s.Fingerprint = opt.fingerprint
	case Resumable:
		s.Resumable = true
	case InOrder:
		s.InOrder = true
	case Host:
		s.host = opt.fingerprint
	case Private:
		s.Private = true
	case Detail:
		s.Detailer = opt.detailer
	case Keep:
		s.Result = opt.result
	case OwnerOf:
		s.OwnerOf = opt.key
	}
	return nil
}

// MaxDuration is within every store's range, with room to add to it.
const MaxDuration = 10 * 365 * 24 * time.Hour

// SetDuration checks d, and rounds it up to the milliseconds that stores count in.
func SetDuration(field *time.Duration, name string, d time.Duration) error {
	if d <= 0 || d > MaxDuration {
		return fmt.Errorf("%w: the %s is %v, and must be positive and at most ten years", backend.ErrInvalid, name, d)
	}
	*field = (d + time.Millisecond - 1).Truncate(time.Millisecond)
	return nil
}
