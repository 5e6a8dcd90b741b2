package call

import "errors"

// ErrConnectionLost is part of an inbox's error if the connection of its transaction died under the
// work or the commit. Package mq takes that for an outage, and not for the message's fault.
var ErrConnectionLost = errors.New("the connection to the database was lost")
