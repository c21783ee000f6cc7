# The datasets of TextTabBench (arXiv 2507.07829). Each belongs to its Kaggle owner, under the license given there.
customer_complaints:
  kaggle_handle: selener/consumer-complaint-database
  file: rows.csv
  task: classification
  target: Company response to consumer
  shape: [23273, 10]
  text_columns: [Sub-product, Issue, Sub-issue, Company, State]
  dropped_columns: [Complaint ID, Date sent to company, 'Timely response?', 'Consumer disputed?']
  max_row_count: 24000
  date_columns: [Date received]
job_frauds:
  kaggle_handle: shivamb/real-or-fake-fake-jobposting-prediction
  file: fake_job_postings.csv
  task: classification
  target: fraudulent
  shape: [17880, 14]
  text_columns: [title, location, company_profile, description, requirements, benefits, industry]
  dropped_columns: [job_id]
hs_cards:
  kaggle_handle: jeradrose/hearthstone-cards
  file: cards_flat.csv
  task: classification
  target: player_class
  shape: [2810, 9]
  text_columns: [name, text, flavor]
  dropped_columns: [id]
  max_missing_fraction: 0.63
kickstarter:
  kaggle_handle: yashkantharia/kickstarter-campaigns
  file: Kickstarter_projects_Feb19.csv
  task: classification
  target: status
  shape: [23660, 17]
  text_columns: [name, sub_category, city, state]
  dropped_columns: [usd_pledged, id]
  max_row_count: 24000
  date_columns: [launched_at, deadline]
osha_accidents:
  kaggle_handle: ruqaiyaship/osha-accident-and-injury-data-1517
  file: OSHA HSE DATA_ALL ABSTRACTS 15-17_FINAL.csv
  task: classification
  target: Task Assigned
  shape: [4847, 18]
  text_columns: [Abstract Text, Event Description, Event Keywords]
  dropped_columns: [summary_nr, proj_cost, proj_type, nature_of_inj, part_of_body, event_type, evn_factor, hum_factor,
    task_assigned]
  date_columns: [Event Date]
spotify:
  kaggle_handle: maharshipandya/-spotify-tracks-dataset
  file: dataset.csv
  task: classification
  target: track_genre
  shape: [10000, 18]
  text_columns: [artists, album_name, track_name]
  dropped_columns: [track_id]
airbnb:
  kaggle_handle: airbnb/seattle
  file: listings.csv
  task: regression
  target: price
  shape: [3818, 55]
  text_columns: [summary, space, description, neighborhood_overview, notes, transit, host_about, host_verifications,
    neighbourhood, neighbourhood_cleansed, amenities]
  dropped_columns: [id, listing_url, thumbnail_url, host_url, medium_url, picture_url, xl_picture_url, host_id, host_thumbnail_url,
    host_picture_url, name, host_name, host_location, street, host_neighbourhood, host_listings_count,
    host_total_listings_count, weekly_price, cleaning_fee, maximum_nights, first_review, last_review]
  date_columns: [host_since]
beer:
  kaggle_handle: ruthgn/beer-profile-and-ratings-data-set
  file: beer_profile_and_ratings.csv
  task: regression
  target: review_overall
  shape: [2914, 20]
  text_columns: [Name, Style, Brewery, Beer Name (Full), Description]
  dropped_columns: [review_aroma, review_appearance, review_palate, review_taste]
calif_houses:
  kaggle_handle: california-house-prices
  file: train.csv
  task: regression
  target: Total interior livable area
  shape: [11349, 29]
  text_columns: [Summary, Heating, Parking, Flooring, Appliances included, Laundry features, Parking features,
    City]
  dropped_columns: [Id, Address, High School, Middle School, Elementary School, State, Region, Sold Price, Listed
      Price, Last Sold On, Listed On]
  max_row_count: 12000
laptops:
  kaggle_handle: dhanushbommavaram/laptop-dataset
  file: complete laptop data0.csv
  task: regression
  target: Price
  shape: [984, 55]
  text_columns: [name, Sales Package, Series, Color, Suitable For, Power Supply, Processor Variant, Clock Speed,
    Graphic Processor, USB Port, HDMI Port, Screen Resolution, Screen Type, Speakers, Internal Mic, Sound
      Properties, Wireless LAN, Dimensions, Weight, Keyboard, Additional Features, Warranty Summary, Web
      Camera, Included Software, Battery Backup, Multi Card Slot]
  dropped_columns: [link, Part Number, Model Number, Model Name]
mercari:
  kaggle_handle: elizabethsam/mercari-price-suggestion-challenge
  file: train.tsv
  task: regression
  target: price
  shape: [12000, 6]
  text_columns: [name, category_name, brand_name, item_description]
  dropped_columns: [train_id]
  max_row_count: 12000
sf_permits:
  kaggle_handle: aparnashastry/building-permit-applications-data
  file: Building_Permits.csv
  task: regression
  target: time_to_approve
  shape: [183794, 28]
  text_columns: [Lot, Street Name, Description, Existing Use, Proposed Use]
  dropped_columns: [Permit Number, Record ID, Permit Expiration Date, Completed Date, First Construction Document
      Date, Current Status Date, Permit Creation Date, Issued Date, Location]
  max_missing_fraction: 0.52
  date_columns: [Filed Date]
wine:
  kaggle_handle: elvinrustam/wine-dataset
  file: WineDataset.csv
  task: regression
  target: Price
  shape: [1281, 15]
  text_columns: [Title, Description, Grape, Characteristics, Region, Appellation]
  max_missing_fraction: 0.6
