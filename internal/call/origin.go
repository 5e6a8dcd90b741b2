package call

import "context"

// An Origin says on whose behalf an adapter calls a Guard. It goes into the events of those calls, and of all calls in their work.
type Origin struct {
	Route    string // a pattern or a method's name, and never a path that a client has chosen
	Consumer string

	// IsSilent means that the calls enforce nothing, so the observers must not hear of them.
	IsSilent bool
}

// Under returns a child of ctx whose calls come from o. The caller must not change o afterwards.
func (o *Origin) Under(ctx context.Context) context.Context {
	work := WorkOf(ctx)
	work.origin = o
	return work.Under(ctx)
}

// OriginOf returns the zero value for a call that no adapter has made.
func OriginOf(ctx context.Context) Origin {
	origin := WorkOf(ctx).origin
	if origin == nil {
		return Origin{}
	}
	return *origin
}
