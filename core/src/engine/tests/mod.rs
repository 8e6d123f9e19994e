mod drafter;
mod overlap;
mod scheduling;
mod sharing;
mod states;
mod toy;
mod windows;
