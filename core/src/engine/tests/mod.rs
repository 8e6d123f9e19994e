mod overlap;
mod scheduling;
mod sharing;
mod toy;
mod windows;
